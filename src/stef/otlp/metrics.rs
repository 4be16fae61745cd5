//! Metrics and their data points.

use super::protobuf::{Message, Result};
use crate::stef::column::put_uvarint;
use crate::stef::{Invalid, Value};

const GAUGE: u64 = 0;
const SUM: u64 = 1;
const HISTOGRAM: u64 = 2;
const EXPONENTIAL_HISTOGRAM: u64 = 3;
const SUMMARY: u64 = 4;

/// The choices of a point's value.
const NO_VALUE: u8 = 0;
const INTEGER_VALUE: u8 = 1;
const FLOAT_VALUE: u8 = 2;
const HISTOGRAM_VALUE: u8 = 3;
const EXPONENTIAL_VALUE: u8 = 4;
const SUMMARY_VALUE: u8 = 5;

const NO_RECORDED_VALUE_FLAG: u64 = 1;
const UNKNOWN_TYPE: Invalid = Invalid("the metric's type is unknown");

/// Writes a metric's own fields and those of its `data`, and returns the number of the latter.
/// What its type does not use can be left over from another metric.
pub(super) fn metric(out: &mut Message, data: &mut Message, metric: &Value) -> Result<u8> {
    let [name, description, unit, kind, metadata, _, temporality, is_monotonic] = metric.fields();
    out.string(1, name)?;
    out.string(2, description)?;
    out.string(3, unit)?;
    out.attributes(12, metadata)?;
    if (SUM..=EXPONENTIAL_HISTOGRAM).contains(&kind.bits) {
        let known = Some(temporality.bits).filter(|&bits| bits <= 2);
        data.uint32(2, known.ok_or(Invalid("the metric's aggregation temporality is unknown"))?)?;
    }
    if kind.bits == SUM {
        data.uint32(3, is_monotonic.bits)?;
    }
    [5, 7, 9, 10, 11].get(kind.bits as usize).copied().ok_or(UNKNOWN_TYPE)
}

#[inline]
pub(super) fn point(
    out: &mut Message,
    metric: &Value,
    attributes: &Value,
    point: &Value,
) -> Result<()> {
    let ([.., kind, _, bounds], [start_ns, time_ns, value, exemplars]) =
        (metric.fields::<6>(), point.fields());
    let (attributes_number, exemplars_number, flags_number) = match kind.bits {
        GAUGE | SUM => (7, Some(5), 8),
        HISTOGRAM => (9, Some(8), 10),
        EXPONENTIAL_HISTOGRAM => (1, Some(11), 10),
        SUMMARY => (7, None, 8),
        _ => return Err(UNKNOWN_TYPE),
    };
    out.fixed64(2, start_ns.bits);
    out.fixed64(3, time_ns.bits);
    out.attributes(attributes_number, attributes)?;
    match (kind.bits, value.choice) {
        (_, NO_VALUE) => out.uint32(flags_number, NO_RECORDED_VALUE_FLAG)?,
        (GAUGE | SUM, INTEGER_VALUE) => out.fixed64(6, value.bits),
        (GAUGE | SUM, FLOAT_VALUE) => out.fixed64(4, value.bits),
        (HISTOGRAM, HISTOGRAM_VALUE) => histogram(out, value, bounds)?,
        (EXPONENTIAL_HISTOGRAM, EXPONENTIAL_VALUE) => exponential_histogram(out, value)?,
        (SUMMARY, SUMMARY_VALUE) => summary(out, value)?,
        _ => return Err(Invalid("the point's value is not of its metric's type")),
    }
    let Some(number) = exemplars_number else { return Ok(()) };
    exemplars.parts.iter().try_for_each(|one| out.nested(number, |out| exemplar(out, one)))
}

/// The count of a histogram of either kind, and those of its sum, minimum and maximum that it has.
fn statistics(out: &mut Message, value: &Value, numbers: [u8; 3]) {
    out.fixed64(4, value.part(0).bits);
    for (index, number) in
        numbers.into_iter().enumerate().filter(|(index, _)| value.bits >> index & 1 == 1)
    {
        out.fixed64(number, value.part(1 + index).bits);
    }
}

fn histogram(out: &mut Message, value: &Value, bounds: &Value) -> Result<()> {
    let [.., counts] = value.fields::<5>();
    if !counts.parts.is_empty() && counts.parts.len() != bounds.parts.len() + 1 {
        return Err(Invalid("the histogram does not have one more bucket than it has bounds"));
    }
    statistics(out, value, [5, 11, 12]);
    let put = |out: &mut Vec<u8>, bits: u64| out.extend_from_slice(&bits.to_le_bytes());
    out.packed(6, counts, put)?;
    out.packed(7, bounds, put)
}

fn exponential_histogram(out: &mut Message, value: &Value) -> Result<()> {
    let [.., scale, zero_count, positive, negative, zero_threshold] = value.fields::<9>();
    statistics(out, value, [5, 12, 13]);
    out.sint32(6, scale.bits)?;
    out.fixed64(7, zero_count.bits);
    for (number, [offset, counts]) in [(8, positive.fields()), (9, negative.fields())] {
        out.nested(number, |out| {
            out.sint32(1, offset.bits).and_then(|()| out.packed(2, counts, put_uvarint))
        })?;
    }
    out.fixed64(14, zero_threshold.bits);
    Ok(())
}

fn summary(out: &mut Message, value: &Value) -> Result<()> {
    let [count, sum, quantiles] = value.fields();
    out.fixed64(4, count.bits);
    out.fixed64(5, sum.bits);
    quantiles.parts.iter().map(Value::fields).try_for_each(|[quantile, value]| {
        out.nested(6, |out| {
            out.fixed64(1, quantile.bits);
            out.fixed64(2, value.bits);
            Ok(())
        })
    })
}

fn exemplar(out: &mut Message, exemplar: &Value) -> Result<()> {
    let [time_ns, value, span_id, trace_id, attributes] = exemplar.fields();
    out.fixed64(2, time_ns.bits);
    match value.choice {
        INTEGER_VALUE => out.fixed64(6, value.bits),
        FLOAT_VALUE => out.fixed64(3, value.bits),
        _ => {}
    }
    out.id::<8>(4, span_id)?;
    out.id::<16>(5, trace_id)?;
    out.attributes(7, attributes)
}
