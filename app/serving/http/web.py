"""The web page at `/`: three static files."""

from pathlib import Path

from fastapi import APIRouter, Request, Response

router = APIRouter(include_in_schema=False)

_FOLDER = Path(__file__).with_name("page")
_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src blob: data:; base-uri 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


@router.api_route("/", methods=["GET", "HEAD"])
@router.get("/page.css")
@router.get("/page.js")
async def page(request: Request) -> Response:
    name, media_type = _FILES[request.scope["route"].path]
    return Response((_FOLDER / name).read_bytes(), headers=_HEADERS, media_type=media_type)
