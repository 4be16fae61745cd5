//! Spans, with their events and links.

use super::protobuf::{Message, Result};
use crate::stef::{Invalid, Value};

const KIND_MAX: u64 = 5;
const STATUS_CODE_MAX: u64 = 2;

pub(super) fn span(out: &mut Message, span: &Value) -> Result<()> {
    let [trace_id, span_id, trace_state, parent_id, flags, name, kind, start_ns, end_ns, rest @ ..] =
        span.fields::<14>();
    let [attributes, dropped_count, events, links, status] = rest;
    let [message, code] = status.fields();
    if kind.bits > KIND_MAX || code.bits > STATUS_CODE_MAX {
        return Err(Invalid("the span's kind or status code is unknown"));
    }
    out.id::<16>(1, trace_id)?;
    out.id::<8>(2, span_id)?;
    out.string(3, trace_state)?;
    out.id::<8>(4, parent_id)?;
    out.string(5, name)?;
    out.uint32(6, kind.bits)?;
    out.fixed64(7, start_ns.bits);
    out.fixed64(8, end_ns.bits);
    out.attributes(9, attributes)?;
    out.uint32(10, dropped_count.bits)?;
    events.parts.iter().try_for_each(|one| out.nested(11, |out| event(out, one)))?;
    links.parts.iter().try_for_each(|one| out.nested(13, |out| link(out, one)))?;
    out.nested(15, |out| out.string(2, message).and_then(|()| out.uint32(3, code.bits)))?;
    out.fixed32(16, flags.bits)
}

fn event(out: &mut Message, event: &Value) -> Result<()> {
    let [name, time_ns, attributes, dropped_count] = event.fields();
    out.fixed64(1, time_ns.bits);
    out.string(2, name)?;
    out.attributes(3, attributes)?;
    out.uint32(4, dropped_count.bits)
}

fn link(out: &mut Message, link: &Value) -> Result<()> {
    let [trace_id, span_id, trace_state, flags, attributes, dropped_count] = link.fields();
    out.id::<16>(1, trace_id)?;
    out.id::<8>(2, span_id)?;
    out.string(3, trace_state)?;
    out.attributes(4, attributes)?;
    out.uint32(5, dropped_count.bits)?;
    out.fixed32(6, flags.bits)
}
