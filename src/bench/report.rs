//! Medians over the rounds, ratios between the contestants, and how they are printed.

use serde::Serialize;

use super::figures::Figures;
use super::workload::Shape;

/// A heading, the name of a figure, and its decimal places.
type Column = (&'static str, &'static str, usize);

const TABLES: [(&str, &[Column]); 6] = [
    (
        "Throughput",
        &[
            ("seconds", "seconds", 2),
            ("MB/s", "megabytes_per_second", 1),
            ("records/s", "records_per_second", 0),
            ("requests/s", "requests_per_second", 0),
            ("% of ceiling", "percent_of_ceiling", 0),
            ("% of first", "percent_of_first", 0),
            ("writes/s", "written_records_per_second", 0),
            ("verified", "verified_records", 0),
            ("content only", "verified_content_only_records", 0),
        ],
    ),
    (
        "Until acknowledged, in microseconds",
        &[
            ("p50", "ack_p50_us", 0),
            ("p90", "ack_p90_us", 0),
            ("p99", "ack_p99_us", 0),
            ("p99.9", "ack_p999_us", 0),
            ("max", "ack_max_us", 0),
        ],
    ),
    (
        "Until delivered to a consumer, in microseconds",
        &[
            ("p50", "delivery_p50_us", 0),
            ("p90", "delivery_p90_us", 0),
            ("p99", "delivery_p99_us", 0),
            ("p99.9", "delivery_p999_us", 0),
            ("max", "delivery_max_us", 0),
        ],
    ),
    (
        "Commits of offsets, and microseconds until they are acknowledged",
        &[
            ("commits/s", "commits_per_second", 0),
            ("p50", "commit_p50_us", 0),
            ("p99", "commit_p99_us", 0),
            ("max", "commit_max_us", 0),
            ("verified", "verified_groups", 0),
        ],
    ),
    (
        "CPU",
        &[
            ("server %", "cpu_percent", 0),
            ("s/GB", "cpu_seconds_per_gigabyte", 2),
            ("s/M records", "cpu_seconds_per_million_records", 2),
            ("load %", "load_cpu_percent", 0),
        ],
    ),
    (
        "Memory, and bytes at the device for each byte of batches",
        &[
            ("peak RSS MB", "peak_rss_megabytes", 1),
            ("written", "device_bytes_per_byte_written", 2),
            ("read", "device_bytes_per_byte_returned", 2),
        ],
    ),
];

#[derive(Clone, Serialize)]
struct Row {
    workload: String,
    server: String,
    shape: Shape,
    median: Figures,
    rounds: Vec<Figures>,
}

impl Row {
    fn speed(&self) -> Option<f64> {
        self.median.get("megabytes_per_second").copied()
    }

    /// What tells apart the rows of one workload and server.
    fn variant(&self) -> (u32, u32) {
        (self.shape.partitions, self.shape.committing_groups)
    }

    fn is_yardstick_for(&self, other: &Self) -> bool {
        other.server == "broker"
            && self.server != "broker"
            && other.workload.starts_with(&self.workload)
            && self.shape.partitions == other.shape.partitions
    }
}

#[derive(Default)]
pub(super) struct Report {
    rows: Vec<Row>,
}

impl Report {
    /// Adds one round's figures.
    pub(super) fn add(&mut self, workload: &str, server: &str, shape: Shape, figures: Figures) {
        let key = (workload, server, (shape.partitions, shape.committing_groups));
        let same = |row: &&mut Row| (&*row.workload, &*row.server, row.variant()) == key;
        if let Some(row) = self.rows.iter_mut().find(same) {
            row.rounds.push(figures);
            row.median = medians(&row.rounds);
        } else {
            let (workload, server, rounds) =
                (workload.into(), server.into(), vec![figures.clone()]);
            self.rows.push(Row { workload, server, shape, median: figures, rounds });
        }
    }

    /// The rows, each with its ratios to its slowest yardstick and to its first variant.
    fn compared(&self) -> Vec<Row> {
        let mut rows = self.rows.clone();
        for row in &mut rows {
            let yardsticks = self.rows.iter().filter(|other| other.is_yardstick_for(row));
            let ceiling = yardsticks.filter_map(Row::speed).min_by(f64::total_cmp);
            let first = self
                .rows
                .iter()
                .find(|other| other.workload == row.workload && other.server == row.server)
                .filter(|first| first.variant() != row.variant())
                .and_then(Row::speed);
            for (name, base) in [("percent_of_ceiling", ceiling), ("percent_of_first", first)] {
                if let Some((speed, base)) = row.speed().zip(base) {
                    row.median.insert(name.into(), speed / base * 100.0);
                }
            }
        }
        rows
    }

    pub(super) fn json(&self) -> serde_json::Result<String> {
        serde_json::to_string_pretty(&serde_json::json!({ "results": self.compared() }))
    }

    pub(super) fn tables(&self) -> String {
        let rows = self.compared();
        let tables = TABLES.iter().filter_map(|(title, columns)| {
            table(&rows, columns).map(|table| format!("{title}\n{table}"))
        });
        tables.collect::<Vec<_>>().join("\n\n")
    }
}

fn medians(rounds: &[Figures]) -> Figures {
    let median = |name: &String| {
        let mut values: Vec<f64> = rounds.iter().filter_map(|f| f.get(name).copied()).collect();
        values.sort_by(f64::total_cmp);
        (name.clone(), values[(values.len() - 1) / 2].midpoint(values[values.len() / 2]))
    };
    rounds.iter().take(1).flat_map(Figures::keys).map(median).collect()
}

/// Leaves out the rows and columns that have nothing to show.
fn table(rows: &[Row], columns: &[Column]) -> Option<String> {
    let shows = |row: &Row, column: &Column| row.median.get(column.1).is_some_and(|v| *v != 0.0);
    let columns: Vec<_> = columns.iter().filter(|c| rows.iter().any(|row| shows(row, c))).collect();
    let has_groups = rows.iter().any(|row| row.shape.committing_groups > 0);
    let labels =
        ["workload", "server", "partitions"].into_iter().chain(has_groups.then_some("groups"));
    let headings = labels.chain(columns.iter().map(|c| c.0));
    let mut lines: Vec<Vec<String>> = vec![headings.map(Into::into).collect()];
    for row in rows.iter().filter(|row| columns.iter().any(|column| shows(row, column))) {
        let mut cells =
            vec![row.workload.clone(), row.server.clone(), row.shape.partitions.to_string()];
        cells.extend(has_groups.then(|| row.shape.committing_groups.to_string()));
        cells.extend(columns.iter().map(|&&(_, name, places)| {
            row.median.get(name).map_or("-".into(), |value| format!("{value:.places$}"))
        }));
        lines.push(cells);
    }
    let align = |(index, cell): (usize, &String)| {
        let width = lines.iter().map(|cells| cells[index].len()).max().unwrap_or_default();
        if index < 2 { format!("  {cell:<width$}") } else { format!("  {cell:>width$}") }
    };
    let text = lines.iter().map(|cells| cells.iter().enumerate().map(align).collect::<String>());
    (lines.len() > 1).then(|| text.collect::<Vec<_>>().join("\n"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::workload::{Fill, Workload};

    #[test]
    fn ratios_compare_medians() {
        let mut report = Report::default();
        let runs = [
            ("ceiling", 1, [400.0, 100.0, 200.0]),
            ("broker", 1, [100.0, 900.0, 90.0]),
            ("broker", 5000, [80.0, 80.0, 1.0]),
        ];
        for (server, partitions, speeds) in runs {
            let shape = Shape { partitions, ..Workload::Wide.shape(Fill::Bulk) };
            for speed in speeds {
                report.add("wide", server, shape, [("megabytes_per_second".into(), speed)].into());
            }
        }
        let rows = report.compared();
        assert_eq!(rows[1].median["percent_of_ceiling"], 50.0);
        assert_eq!(rows[2].median["percent_of_first"], 80.0);
        assert!(!rows[2].median.contains_key("percent_of_ceiling"));
    }
}
