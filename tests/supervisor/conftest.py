from ..serving.conftest import models, server  # noqa: F401
