package telemetry

import (
	"iter"
	"maps"
	"slices"

	"go.opentelemetry.io/collector/pdata/pcommon"
	"go.opentelemetry.io/collector/pdata/pmetric"
	"go.opentelemetry.io/collector/pdata/ptrace"
)

func points(batch []byte) (items [][]byte) {
	for _, resource := range Metrics(batch).ResourceMetrics().All() {
		for _, scope := range resource.ScopeMetrics().All() {
			single := pmetric.NewMetrics()
			r := single.ResourceMetrics().AppendEmpty()
			resource.Resource().CopyTo(r.Resource())
			r.SetSchemaUrl(resource.SchemaUrl())
			s := r.ScopeMetrics().AppendEmpty()
			scope.Scope().CopyTo(s.Scope())
			s.SetSchemaUrl(scope.SchemaUrl())
			m := s.Metrics().AppendEmpty()
			emit := func() { items = append(items, metricsBatch(single)) }
			for _, metric := range scope.Metrics().All() {
				metric.MoveTo(m)
				switch m.Type() {
				case pmetric.MetricTypeGauge:
					oneAtATime(m.Gauge().DataPoints(), pmetric.NewNumberDataPointSlice(), emit)
				case pmetric.MetricTypeSum:
					oneAtATime(m.Sum().DataPoints(), pmetric.NewNumberDataPointSlice(), emit)
				case pmetric.MetricTypeHistogram:
					oneAtATime(m.Histogram().DataPoints(), pmetric.NewHistogramDataPointSlice(), emit)
				case pmetric.MetricTypeExponentialHistogram:
					spare := pmetric.NewExponentialHistogramDataPointSlice()
					oneAtATime(m.ExponentialHistogram().DataPoints(), spare, emit)
				case pmetric.MetricTypeSummary:
					oneAtATime(m.Summary().DataPoints(), pmetric.NewSummaryDataPointSlice(), emit)
				default:
					emit()
				}
			}
		}
	}
	return items
}

func spans(batch []byte) (items [][]byte) {
	for _, resource := range Spans(batch).ResourceSpans().All() {
		for _, scope := range resource.ScopeSpans().All() {
			single := ptrace.NewTraces()
			r := single.ResourceSpans().AppendEmpty()
			resource.Resource().CopyTo(r.Resource())
			r.SetSchemaUrl(resource.SchemaUrl())
			s := r.ScopeSpans().AppendEmpty()
			scope.Scope().CopyTo(s.Scope())
			s.SetSchemaUrl(scope.SchemaUrl())
			only := s.Spans().AppendEmpty()
			for _, span := range scope.Spans().All() {
				span.MoveTo(only)
				items = append(items, spansBatch(single))
			}
		}
	}
	return items
}

type slice[S, E any] interface {
	Len() int
	At(int) E
	AppendEmpty() E
	MoveAndAppendTo(S)
}

// oneAtATime calls emit with each of the list's elements alone in the list.
func oneAtATime[E interface{ MoveTo(E) }, S slice[S, E]](list, spare S, emit func()) {
	list.MoveAndAppendTo(spare)
	only := list.AppendEmpty()
	for i := range spare.Len() {
		spare.At(i).MoveTo(only)
		emit()
	}
}

// carriedMetrics does to exemplars what the Go library does: it sorts their attributes.
func carriedMetrics(batch []byte) []byte {
	all := Metrics(batch)
	for _, resource := range all.ResourceMetrics().All() {
		for _, scope := range resource.ScopeMetrics().All() {
			for _, m := range scope.Metrics().All() {
				switch m.Type() {
				case pmetric.MetricTypeGauge:
					carryExemplars(m.Gauge().DataPoints().All())
				case pmetric.MetricTypeSum:
					carryExemplars(m.Sum().DataPoints().All())
				case pmetric.MetricTypeHistogram:
					carryExemplars(m.Histogram().DataPoints().All())
				case pmetric.MetricTypeExponentialHistogram:
					carryExemplars(m.ExponentialHistogram().DataPoints().All())
				}
			}
		}
	}
	return metricsBatch(all)
}

type withExemplars interface {
	Exemplars() pmetric.ExemplarSlice
}

func carryExemplars[P withExemplars](points iter.Seq2[int, P]) {
	for _, point := range points {
		for _, exemplar := range point.Exemplars().All() {
			values, sorted := maps.Collect(exemplar.FilteredAttributes().All()), pcommon.NewMap()
			for _, key := range slices.Sorted(maps.Keys(values)) {
				values[key].CopyTo(sorted.PutEmpty(key))
			}
			sorted.MoveTo(exemplar.FilteredAttributes())
		}
	}
}

// carriedSpans clears the counts of dropped events and links, for which STEF has no fields.
func carriedSpans(batch []byte) []byte {
	all := Spans(batch)
	for _, resource := range all.ResourceSpans().All() {
		for _, scope := range resource.ScopeSpans().All() {
			for _, span := range scope.Spans().All() {
				span.SetDroppedEventsCount(0)
				span.SetDroppedLinksCount(0)
			}
		}
	}
	return spansBatch(all)
}
