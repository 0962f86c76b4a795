"""/v1/models, with the fields of OpenAI, Anthropic and llama-server."""

import math
from datetime import UTC, datetime

from starlette.requests import Request
from starlette.responses import Response

from ..responses import Json, json_response
from ..services import Service, named


async def models(request: Request) -> Response:
    services = request.app.state.services
    names = dict.fromkeys(each.name for each in services)
    cards = [_card(named(services, name), request.app.state.started) for name in names]
    return json_response({"object": "list", "data": cards, "has_more": False})


async def model(request: Request) -> Response:
    service = named(request.app.state.services, request.path_params["name"])
    return json_response(_card(service, request.app.state.started))


def _card(service: Service, started: int) -> Json:
    model, file = service.model, service.model.file
    return {
        "id": service.name,
        "object": "model",
        "created": started,
        "owned_by": "refengine",
        "type": "model",
        "display_name": service.name,
        "created_at": datetime.fromtimestamp(started, UTC).isoformat(),
        "lifecycle": "active",
        "meta": {
            "n_vocab": model.n_vocab,
            "n_ctx": service.max_length,
            "n_ctx_train": model.n_ctx_train,
            "n_embd": model.n_embd,
            "n_params": sum(math.prod(file.shape(name)) for name in file.tensor_names()),
        },
    }
