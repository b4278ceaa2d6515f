"""Lists the recipes that image classifiers are commonly trained with."""

from typing import Literal, NamedTuple

from ...core.recipe import Recipe


class Colours(NamedTuple):
    """Holds a channel order and a normalisation. `mean` and `std` are in the order of `channels`."""

    name: str
    scale: float
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    channels: Literal["rgb", "bgr", "gray"] = "rgb"
    invert: bool = False

    def __str__(self) -> str:
        order = "grey" if self.channels == "gray" else self.channels.upper()
        return f"{order}, {self.name}{', inverted' * self.invert}"


class Crop(NamedTuple):
    name: str
    resize: Literal["stretch", "short_side", "pad"]
    kept: float = 1.0
    """The crop keeps this part of the resized side."""


class Candidate(NamedTuple):
    colours: Colours
    crop: Crop

    def __str__(self) -> str:
        return f"{self.colours}, {self.crop.name}"

    def recipe(self, base: Recipe) -> Recipe:
        """Return this candidate's recipe, with the size and layout of `base`, which the model's input fixes."""
        height, width = (int(side / self.crop.kept) for side in base.size)
        return Recipe(
            size=base.size,
            layout=base.layout,
            region=base.region,
            bit_depth=base.bit_depth,
            invert=self.colours.invert,
            resize=self.crop.resize,
            resize_to=(height, width) if self.crop.kept < 1 else None,
            filter="bicubic" if self.crop.resize == "short_side" else "bilinear",
            channels=self.colours.channels,
            scale=self.colours.scale,
            mean=self.colours.mean,
            std=self.colours.std,
        )


# In both lists the commonest come first, and win an exact tie.
CROPS = (
    Crop("centre crop of 87.5%", "short_side", 0.875),
    Crop("stretch", "stretch"),
    Crop("centre crop of 100%", "short_side"),
    Crop("pad", "pad"),
)

_IMAGENET = Colours("ImageNet mean and std", 1 / 255, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_RAW = Colours("0 to 255", 1.0)
_PLAIN = (Colours("-1 to 1", 1 / 255, (0.5,) * 3, (0.5,) * 3), Colours("0 to 1", 1 / 255), _RAW)
_COLOUR = (_IMAGENET, *_PLAIN, Colours("0 to 255 less Caffe's mean", 1.0, (123.68, 116.779, 103.939)))
_GREY = (
    *_PLAIN,
    Colours("MNIST mean and std", 1 / 255, (0.1307,), (0.3081,)),
    Colours("ImageNet mean and std", 1 / 255, (0.449,), (0.226,)),
)


def colour_candidates(base: Recipe, dtype: str) -> list[Colours]:
    # A graph that takes bytes does its own normalising.
    kinds = (_RAW,) if dtype == "uint8" else _GREY if base.channels == "gray" else _COLOUR
    if base.channels == "gray":
        greys = [kind._replace(channels="gray", mean=kind.mean[:1], std=kind.std[:1]) for kind in kinds]
        return [*greys, *(kind._replace(invert=True) for kind in greys)]
    return [*kinds, *(kind._replace(channels="bgr", mean=kind.mean[::-1], std=kind.std[::-1]) for kind in kinds)]
