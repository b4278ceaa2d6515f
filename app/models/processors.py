"""Recipes from the configs of transformers' image processors and of timm."""

import math

from ..config_loader import Table


def timm_recipe(config: Table) -> Table:
    c = config["pretrained_cfg"]
    size = c["input_size"][1:]
    return {
        "size": size,
        "resize": "short_side",
        "resize_to": [math.floor(s / c["crop_pct"]) for s in size],
        "filter": c["interpolation"],
        "crop_rounding": "half_even",
        "mean": c["mean"],
        "std": c["std"],
    }


def transformers_recipe(processor: Table, config: Table) -> Table:
    fields = {"size": processor["size"], "mean": processor["image_mean"], "std": processor["image_std"]}
    if "crop_pct" in processor:
        fields |= {
            "resize": "short_side",
            "resize_to": int(processor["size"] / processor["crop_pct"]),
            "filter": "bicubic",
        }
    return fields
