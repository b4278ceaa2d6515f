from app.backends.plan import Plan
from app.config.loader import load_settings
from app.models.loader import load_model


def make_plan(cache_dir, rung, **options):
    [model] = load_settings(**options).models
    return Plan(spec=load_model(model, cache_dir), settings=model, cache_dir=cache_dir, rung=rung)
