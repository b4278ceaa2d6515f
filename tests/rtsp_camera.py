"""A real RTSP server on loopback, and a camera that publishes to it."""

import contextlib
import json
import socket
import subprocess
import threading
import time

import av

from .video_files import painted

PASSWORD = "s3cret-word"


class Camera(contextlib.ExitStack):
    """It shows the colour named by `letter`, at `address`, whenever it has been started."""

    def __init__(self, folder, rate=20):
        super().__init__()
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.shown_address = f"rtsp://127.0.0.1:{free.getsockname()[1]}/door"
        self.address = self.shown_address.replace("//", f"//me:{PASSWORD}@")
        self.letter, self._rate, self._folder = "r", rate, folder
        user = {"user": "me", "pass": PASSWORD, "permissions": [{"action": "publish"}, {"action": "read"}]}
        settings = {"rtspAddress": self.shown_address.split("/")[2], "rtspTransports": ["tcp"], "logLevel": "error"}
        settings |= dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False)
        (folder / "rtsp.yml").write_text(json.dumps(settings | {"authInternalUsers": [user], "paths": {"door": {}}}))

    def start(self):
        self.server = self.enter_context(subprocess.Popen(["mediamtx", "rtsp.yml"], cwd=self._folder))
        self.callback(self.server.kill)
        stop, publishing = threading.Event(), threading.Event()
        (thread := threading.Thread(target=self._publish, args=(stop, publishing))).start()
        self.callback(thread.join)
        self.callback(self.server.kill)
        self.callback(stop.set)
        while not publishing.wait(0.05):
            assert self.server.poll() is None, "mediamtx has ended"

    def _publish(self, stop, publishing):
        while not stop.wait(0.05):
            with (
                contextlib.suppress(av.FFmpegError),
                av.open(self.address, "w", "rtsp", {"rtsp_transport": "tcp"}) as out,
            ):
                stream = out.add_stream("libx264", self._rate, {"tune": "zerolatency", "g": "5"})
                stream.codec_context.width = stream.codec_context.height = 64
                number, started = 0, time.monotonic()
                while not stop.wait(started + number / self._rate - time.monotonic()):
                    frame = av.VideoFrame.from_ndarray(painted(self.letter)[0], "rgb24")
                    frame.pts, number = number, number + 1
                    out.mux(stream.encode(frame))
                    if number > 2:
                        publishing.set()
