//! What a run counts, and the figures that follow from it.

use std::collections::BTreeMap;
use std::time::Duration;

use hdrhistogram::Histogram;

use super::process::Usage;

const LATENCY_NS_MAX: u64 = 3600 * 1_000_000_000;
const QUANTILES: [(&str, f64); 5] =
    [("p50", 0.5), ("p90", 0.9), ("p99", 0.99), ("p999", 0.999), ("max", 1.0)];

/// Numbers by their names in the JSON report. One that does not apply to a run is absent.
pub(super) type Figures = BTreeMap<String, f64>;

/// Batches that went one way. Times count from the start of the run.
pub(super) struct Flow {
    pub(super) requests: u64,
    pub(super) records: u64,
    pub(super) batch_bytes: u64,
    /// When the last batch was counted.
    pub(super) last: Duration,
    latency_ns: Histogram<u64>,
}

impl Default for Flow {
    fn default() -> Self {
        let latency_ns = Histogram::new_with_max(LATENCY_NS_MAX, 3).expect("the bounds are valid");
        Self { requests: 0, records: 0, batch_bytes: 0, last: Duration::ZERO, latency_ns }
    }
}

impl Flow {
    pub(super) fn count_batch(&mut self, records: u32, bytes: usize, now: Duration) {
        self.records += u64::from(records);
        self.batch_bytes += bytes as u64;
        self.last = now;
    }

    pub(super) fn count_latency(&mut self, due: Duration, now: Duration) {
        self.latency_ns.saturating_record(now.saturating_sub(due).as_nanos() as u64);
    }
}

/// All that one run counted.
pub(super) struct Outcome {
    pub(super) elapsed: Duration,
    pub(super) written: Flow,
    /// Delivered to the consumers at the tail, all together.
    pub(super) tailed: Flow,
    /// Read from what was stored before the run.
    pub(super) read: Option<Flow>,
    /// Has only requests and their latency.
    pub(super) committed: Option<Flow>,
}

impl Outcome {
    /// Throughput is of what was read if the run was a reading, and else of what was written. Its
    /// values have `record_bytes`. `server` and `load` are what each process used during the run.
    pub(super) fn figures(
        &self,
        record_bytes: usize,
        server: Option<Usage>,
        load: Usage,
    ) -> Figures {
        let window = self.elapsed.as_secs_f64();
        let (flow, seconds) = match &self.read {
            Some(read) => (read, read.last.as_secs_f64()),
            None => (&self.written, window),
        };
        let records = flow.records as f64;
        let megabytes = records * record_bytes as f64 / 1e6;
        let mut figures = vec![
            ("seconds", seconds),
            ("records", records),
            ("records_per_second", records / seconds),
            ("megabytes_per_second", megabytes / seconds),
            ("requests_per_second", flow.requests as f64 / seconds),
            ("load_cpu_percent", load.cpu.as_secs_f64() / window * 100.0),
        ];
        if self.read.is_some() {
            figures.push(("written_records_per_second", self.written.records as f64 / window));
        }
        if let Some(committed) = &self.committed {
            figures.push(("commits_per_second", committed.requests as f64 / window));
        }
        if let Some(server) = server {
            let cpu = server.cpu.as_secs_f64();
            let returned = self.read.as_ref().unwrap_or(&self.tailed).batch_bytes as f64;
            let written = self.written.batch_bytes as f64;
            figures.extend([
                ("cpu_percent", cpu / window * 100.0),
                ("cpu_seconds_per_gigabyte", cpu / megabytes * 1e3),
                ("cpu_seconds_per_million_records", cpu / records * 1e6),
                ("peak_rss_megabytes", server.peak_rss_bytes as f64 / 1e6),
                ("device_bytes_per_byte_written", server.written_bytes as f64 / written),
                ("device_bytes_per_byte_returned", server.read_bytes as f64 / returned),
            ]);
        }
        // A ratio to nothing does not apply.
        figures.retain(|(_, value)| value.is_finite());
        let named = figures.into_iter().map(|(name, value)| (name.to_owned(), value));
        named
            .chain(quantiles("ack", &self.written))
            .chain(quantiles("delivery", &self.tailed))
            .chain(self.committed.iter().flat_map(|flow| quantiles("commit", flow)))
            .collect()
    }
}

fn quantiles(prefix: &str, flow: &Flow) -> impl Iterator<Item = (String, f64)> {
    QUANTILES.iter().filter(|_| !flow.latency_ns.is_empty()).map(move |&(name, quantile)| {
        (format!("{prefix}_{name}_us"), flow.latency_ns.value_at_quantile(quantile) as f64 / 1e3)
    })
}
