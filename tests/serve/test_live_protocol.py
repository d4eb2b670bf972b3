"""The live socket's rows and messages, against SGLang's own code."""

import asyncio
import dataclasses
import io
import math
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sglang_oracle import definitions

from cosmos3.serve.live_protocol import FrameFormat, FreeRunning

REALTIME = "runtime/entrypoints/openai/realtime"
ADAPTER, IDLE = f"{REALTIME}/adapters/cosmos_dreams_realtime_adapter.py", [0.0, 1.0]
rows = st.lists(st.sampled_from([IDLE, [1.0, 0.0], [-1.0, 0.5]]), min_size=1, max_size=9)


@pytest.fixture(scope="module")
def controls():
    names = "ACTION_EVENT_KIND validate_action_row validate_action_script CosmosDreamsActionControlState"
    signals = vars(definitions("runtime/realtime/control_signals.py"))
    scope = {name: value for name, value in signals.items() if not name.startswith("_")}
    return definitions(ADAPTER, *names.split(), math=math, **scope).CosmosDreamsActionControlState


@given(st.lists(st.tuples(st.sampled_from(["row", "script", "states", "chunk"]), rows), max_size=20))
def test_events_come_to_the_rows_that_sglang_plays(controls, events):
    theirs, ours = controls(idle_row=IDLE, raw_action_dim=2), FreeRunning(4, IDLE)
    for id, (kind, rows) in enumerate([*events, *[("chunk", [])] * 4]):
        if kind == "row":
            theirs.receive_event_payload(rows[0], event_id=id)
            ours.add_row(rows[0], id)
        elif kind == "script":
            theirs.receive_event_payload(rows, event_id=id)
            ours.add_script(rows, id)
        elif kind == "states":
            transitions = [{"actions": row} for row in rows[1:]]
            theirs.receive_event_payload({"mode": "state", "transitions": transitions}, event_id=id)
            ours.add_states(rows[1:], id)
        else:
            assert ours.take()[:3] == (theirs.sample_rows(4), theirs.latest_sampled_event_id, None)


@pytest.mark.parametrize(
    ("name", "count", "quality", "max_width"),
    [
        ("raw", 4, None, None),
        ("raw", 17, None, 32),
        ("webp", 9, None, None),
        ("jpeg", 9, None, None),
        ("jpeg", 1, 50, 30),
    ],
)
def test_frames_make_the_messages_that_sglang_sends(name, count, quality, max_width):
    names = """RAW_RGB_FRAMES_PER_WS_MESSAGE ENCODED_PREVIEW_FRAMES_PER_WS_MESSAGE FRAME_BATCH_PACK_OFFLOAD_BYTES
        WEBP_DEFAULT_QUALITY JPEG_DEFAULT_QUALITY JPEG_SUBSAMPLING RAW_LOSSLESS_OUTPUT_FORMAT ENCODED_PREVIEW_FORMATS
        empty_frame_send_stats _raw_rgb_frame_metadata _frame_shape_from_metadata _TransportPayload _split_frame_batch
        _encode_rgb_frame_to_webp _encode_rgb_frame_to_jpeg _preview_dimensions _resize_preview_image
        _pack_frame_batch_message _pack_frame_batch_header _build_transport_payload _should_build_payload_off_loop
        _is_encoded_preview_transport _build_encoded_preview_payloads _build_encoded_preview_payload
        RawRGBRealtimeOutputAdapter"""
    constants = ("RAW_RGB_CONTENT_TYPE", "WEBP_FRAME_CONTENT_TYPE", "JPEG_FRAME_CONTENT_TYPE", "RAW_RGB_CHANNELS")
    video = definitions("runtime/realtime/video.py", *constants)
    scope = {"asyncio": asyncio, "io": io, "msgspec": msgspec, "Image": Image, "dataclass": dataclasses.dataclass}
    scope |= {constant: getattr(video, constant) for constant in constants}
    scope["RealtimeStageTimer"] = definitions(f"{REALTIME}/timer.py").RealtimeStageTimer
    theirs = definitions(f"{REALTIME}/realtime_output_adapter.py", *names.split(), **scope)
    frames, sent = np.random.default_rng(0).integers(0, 256, (count, 48, 64, 3), np.uint8), []

    async def send_bytes(message):
        sent.append(message)

    batch = SimpleNamespace(block_idx=2, request_id="r", realtime_event_id=3, width=64, height=48)
    batch.enable_upscaling, batch.realtime_output_format = False, name
    batch.output_compression, batch.realtime_preview_max_width = quality, max_width
    result = SimpleNamespace(raw_frame_content_type=video.RAW_RGB_CONTENT_TYPE, raw_frame_metadata=None)
    result.raw_frame_batches = [[frame.tobytes() for frame in frames]]
    asyncio.run(theirs.RawRGBRealtimeOutputAdapter().send(SimpleNamespace(send_bytes=send_bytes), None, result, batch))

    def decoded(messages):
        bare = [index + 1 for index, message in enumerate(messages) if b"frame_batch_header" in message]
        return [each if index in bare else msgspec.msgpack.decode(each) for index, each in enumerate(messages)]

    ours = FrameFormat(name, quality, max_width).pack(frames, {"request_id": "r", "chunk_index": 2, "event_id": 3})
    assert decoded(ours) == decoded(sent)
