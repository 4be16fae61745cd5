"""Services for Restate to invoke: recorder.py ADDRESS FILE. Each call is a JSON line in FILE."""

import asyncio
import json
import sys
import time
from typing import Any

from hypercorn.asyncio import serve
from hypercorn.config import Config
from restate.serde import BytesSerde

import restate

RAW: dict[str, Any] = {"accept": "*/*", "input_serde": BytesSerde()}
orders = restate.Service("orders")
carts = restate.VirtualObject("carts")
sink = restate.Service("sink")


def record(context: restate.Context, key: str | None, payload: bytes) -> None:
    call = {
        "key": key,
        "value": payload.decode(),
        "headers": dict(context.request().headers),
        "time": time.time(),
    }
    with open(sys.argv[2], "a") as calls:
        print(json.dumps(call), file=calls)


@orders.handler("handle", **RAW)
async def handle_order(context: restate.Context, payload: bytes) -> None:
    record(context, None, payload)


@carts.handler("handle", **RAW)
async def handle_cart(context: restate.ObjectContext, payload: bytes) -> None:
    record(context, context.key(), payload)


@sink.handler("handle", **RAW)
async def discard(context: restate.Context, payload: bytes) -> None:
    pass


if __name__ == "__main__":
    app: Any = restate.app([orders, carts, sink])
    asyncio.run(serve(app, Config.from_mapping(bind=[sys.argv[1]])))
