package telemetry

import (
	"fmt"
	"math/rand/v2"

	"go.opentelemetry.io/collector/pdata/pcommon"
	"go.opentelemetry.io/collector/pdata/pmetric"
	"go.opentelemetry.io/collector/pdata/ptrace"
)

type maker struct {
	*rand.Rand
	batch int
	now   pcommon.Timestamp
}

func newMaker(batch int) *maker {
	now := pcommon.Timestamp(1_700_000_000+batch) * 1e9
	return &maker{rand.New(rand.NewPCG(1, uint64(batch))), batch, now}
}

func (m *maker) tick() pcommon.Timestamp {
	m.now += pcommon.Timestamp(1 + m.IntN(1e6))
	return m.now
}

func (m *maker) amount() float64 { return float64(m.IntN(8000)-1000) / 8 }

func (m *maker) traceID() pcommon.TraceID {
	return pcommon.TraceID{0: 0xab, 7: byte(m.Uint32()), 15: byte(m.Uint32())}
}

func (m *maker) spanID() pcommon.SpanID { return pcommon.SpanID{1: 0xc, 7: byte(m.Uint32())} }

func (m *maker) attributes(into pcommon.Map) {
	for i := range m.IntN(4) {
		m.value(into.PutEmpty(fmt.Sprint("key.", 9-i)))
	}
}

func (m *maker) value(into pcommon.Value) {
	switch m.IntN(10) {
	case 0:
		into.SetBool(m.IntN(2) == 0)
	case 1:
		into.SetInt(m.Int64N(7) - 3)
	case 2:
		into.SetDouble(m.amount())
	case 3:
		into.SetEmptyBytes().Append(0xff, byte(m.Uint32()))
	case 4:
		list := into.SetEmptySlice()
		for range m.IntN(3) {
			m.value(list.AppendEmpty())
		}
	case 5:
		// The Go library garbles a nested map of more than one entry before it sends it.
		m.value(into.SetEmptyMap().PutEmpty("inner"))
	case 6:
		// It stays empty.
	default:
		into.SetStr([]string{"", "north", "süd", "GET /kettles"}[m.IntN(4)])
	}
}

func (m *maker) resource(into pcommon.Resource, i int) {
	into.Attributes().PutStr("service.name", fmt.Sprint("bakery-", i))
	into.Attributes().PutInt("shift", int64(m.batch%3))
	into.SetDroppedAttributesCount(uint32(i))
}

func (m *maker) scope(into pcommon.InstrumentationScope, i int) {
	into.SetName(fmt.Sprint("oven-", i))
	into.SetVersion("1.2")
	into.SetDroppedAttributesCount(uint32(i))
	m.attributes(into.Attributes())
}

func makeUpMetrics(batch int) []byte {
	m, all := newMaker(batch), pmetric.NewMetrics()
	for i := range 2 {
		resource := all.ResourceMetrics().AppendEmpty()
		m.resource(resource.Resource(), i)
		resource.SetSchemaUrl("urn:bakery:resource")
		for j := range 2 - i {
			scope := resource.ScopeMetrics().AppendEmpty()
			m.scope(scope.Scope(), j)
			scope.SetSchemaUrl("urn:bakery:scope")
			kinds := []func(pmetric.Metric){m.sum, m.gauge, m.histogram, m.exponential, m.summary}
			for k, fill := range kinds {
				metric := scope.Metrics().AppendEmpty()
				metric.SetName(fmt.Sprint("loaves.", k))
				metric.SetDescription("Made up")
				metric.SetUnit("g")
				m.attributes(metric.Metadata())
				fill(metric)
			}
		}
	}
	return metricsBatch(all)
}

type point interface {
	SetStartTimestamp(pcommon.Timestamp)
	SetTimestamp(pcommon.Timestamp)
	Attributes() pcommon.Map
}

// add gives a new point with what all kinds have.
func add[P point](m *maker, list interface{ AppendEmpty() P }) P {
	p := list.AppendEmpty()
	p.SetStartTimestamp(1_600_000_000e9)
	p.SetTimestamp(m.tick())
	m.attributes(p.Attributes())
	return p
}

func (m *maker) exemplars(into pmetric.ExemplarSlice) {
	for i := range m.IntN(3) {
		exemplar := into.AppendEmpty()
		exemplar.SetTimestamp(m.tick())
		exemplar.SetTraceID(m.traceID())
		exemplar.SetSpanID(m.spanID())
		m.attributes(exemplar.FilteredAttributes())
		if i == 0 {
			exemplar.SetDoubleValue(m.amount())
		} else {
			exemplar.SetIntValue(-7)
		}
	}
}

func (m *maker) temporality() pmetric.AggregationTemporality {
	return pmetric.AggregationTemporality(1 + m.IntN(2))
}

func (m *maker) numbers(into pmetric.NumberDataPointSlice) {
	for i := range 4 {
		p := add(m, into)
		m.exemplars(p.Exemplars())
		switch i {
		case 0:
			p.SetDoubleValue(m.amount())
		case 1:
			p.SetFlags(pmetric.DefaultDataPointFlags.WithNoRecordedValue(true))
		default:
			p.SetIntValue(m.Int64N(5) - 2)
		}
	}
}

func (m *maker) gauge(into pmetric.Metric) { m.numbers(into.SetEmptyGauge().DataPoints()) }

func (m *maker) sum(into pmetric.Metric) {
	sum := into.SetEmptySum()
	sum.SetIsMonotonic(m.IntN(2) == 0)
	sum.SetAggregationTemporality(m.temporality())
	m.numbers(sum.DataPoints())
}

// sometimes sets each optional field to an amount, or not.
func (m *maker) sometimes(setters ...func(float64)) {
	for _, set := range setters {
		if m.IntN(3) > 0 {
			set(m.amount())
		}
	}
}

func (m *maker) histogram(into pmetric.Metric) {
	histogram := into.SetEmptyHistogram()
	histogram.SetAggregationTemporality(m.temporality())
	for range 3 {
		p := add(m, histogram.DataPoints())
		p.ExplicitBounds().Append(0, 2.5, 100)
		p.BucketCounts().Append(0, m.Uint64N(9), 3, 1<<40)
		p.SetCount(p.BucketCounts().At(1) + 3 + 1<<40)
		m.sometimes(p.SetSum, p.SetMin, p.SetMax)
		m.exemplars(p.Exemplars())
	}
}

func (m *maker) exponential(into pmetric.Metric) {
	histogram := into.SetEmptyExponentialHistogram()
	histogram.SetAggregationTemporality(m.temporality())
	for range 3 {
		p := add(m, histogram.DataPoints())
		p.SetScale(m.Int32N(9) - 4)
		p.SetZeroCount(m.Uint64N(3))
		p.SetCount(p.ZeroCount() + 304)
		p.Positive().SetOffset(m.Int32N(9) - 4)
		p.Positive().BucketCounts().Append(1, 0, 300)
		p.Negative().SetOffset(-2)
		p.Negative().BucketCounts().Append(3)
		m.sometimes(p.SetSum, p.SetMin, p.SetMax, p.SetZeroThreshold)
		m.exemplars(p.Exemplars())
	}
}

func (m *maker) summary(into pmetric.Metric) {
	summary := into.SetEmptySummary()
	for i := range 3 {
		p := add(m, summary.DataPoints())
		p.SetCount(m.Uint64N(99))
		p.SetSum(m.amount())
		for j := range 2 * i {
			quantile := p.QuantileValues().AppendEmpty()
			quantile.SetQuantile(float64(j) / 4)
			quantile.SetValue(m.amount())
		}
	}
}

func makeUpSpans(batch int) []byte {
	m, all := newMaker(batch), ptrace.NewTraces()
	for i := range 2 {
		resource := all.ResourceSpans().AppendEmpty()
		m.resource(resource.Resource(), i)
		resource.SetSchemaUrl("urn:bakery:resource")
		for j := range 2 - i {
			scope := resource.ScopeSpans().AppendEmpty()
			m.scope(scope.Scope(), j)
			scope.SetSchemaUrl("urn:bakery:scope")
			for kind := range ptrace.SpanKindConsumer + 1 {
				m.span(scope.Spans().AppendEmpty(), kind)
			}
		}
	}
	return spansBatch(all)
}

func (m *maker) span(span ptrace.Span, kind ptrace.SpanKind) {
	span.SetKind(kind)
	span.SetName(fmt.Sprint("knead-", m.IntN(5)))
	span.SetTraceID(m.traceID())
	span.SetSpanID(m.spanID())
	span.SetStartTimestamp(m.tick())
	span.SetEndTimestamp(m.tick())
	span.SetDroppedAttributesCount(m.Uint32N(3))
	span.SetDroppedEventsCount(m.Uint32N(2))
	span.SetDroppedLinksCount(m.Uint32N(2))
	span.Status().SetCode(ptrace.StatusCode(m.IntN(3)))
	m.attributes(span.Attributes())
	if m.IntN(2) == 0 {
		span.SetParentSpanID(m.spanID())
		span.SetFlags(0x301)
		span.TraceState().FromRaw("yeast=wild")
		span.Status().SetMessage("burnt")
	}
	for range m.IntN(3) {
		event := span.Events().AppendEmpty()
		event.SetName("rise")
		event.SetTimestamp(m.tick())
		event.SetDroppedAttributesCount(m.Uint32N(3))
		m.attributes(event.Attributes())
	}
	for range m.IntN(3) {
		link := span.Links().AppendEmpty()
		link.SetTraceID(m.traceID())
		link.SetSpanID(m.spanID())
		link.SetFlags(m.Uint32N(2))
		link.TraceState().FromRaw("flour=rye")
		link.SetDroppedAttributesCount(m.Uint32N(3))
		m.attributes(link.Attributes())
	}
}
