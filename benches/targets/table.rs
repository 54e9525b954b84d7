//! Figures, and the Markdown that shows them.

use std::time::Duration;

pub struct Row {
    what: String,
    figure: String,
    target: String,
    is_met: bool,
}

impl Row {
    pub fn new(
        what: impl Into<String>,
        figure: impl Into<String>,
        target: impl Into<String>,
        is_met: bool,
    ) -> Self {
        Self {
            what: what.into(),
            figure: figure.into(),
            target: target.into(),
            is_met,
        }
    }
}

pub fn targets(rows: &[(&str, Row)]) -> String {
    let line = |(name, row): &(&str, Row)| {
        let verdict = if row.is_met { "met" } else { "**missed**" };
        format!(
            "| `{name}` | {} | {} | {} | {verdict} |\n",
            row.what, row.figure, row.target
        )
    };
    "| Row | What | Measured | Target | Result |\n|---|---|---|---|---|\n".to_owned()
        + &rows.iter().map(line).collect::<String>()
}

pub fn machine(took: Duration) -> String {
    let field = |file, name| crate::process::field(file, name).unwrap_or_default();
    let kib: f64 = field("/proc/meminfo", "MemTotal")
        .trim_end_matches(" kB")
        .parse()
        .unwrap_or_default();
    format!(
        "Measured on {} cores of {} with {:.0} GiB, in {:.1} minutes.",
        std::thread::available_parallelism().map_or(0, usize::from),
        field("/proc/cpuinfo", "model name"),
        kib / f64::from(1 << 20),
        took.as_secs_f64() / 60.0,
    )
}

/// The least sample that so many hundredths of them do not exceed.
pub fn percentile(samples: impl IntoIterator<Item = Duration>, hundredths: usize) -> Duration {
    let mut samples = Vec::from_iter(samples);
    samples.sort();
    samples[(samples.len() * hundredths).div_ceil(100) - 1]
}

pub fn median(samples: impl IntoIterator<Item = Duration>) -> Duration {
    percentile(samples, 50)
}

pub fn time(time: Duration) -> String {
    match time.as_secs_f64() {
        seconds @ ..0.01 => format!("{:.1} ms", seconds * 1e3),
        seconds @ ..1.0 => format!("{:.0} ms", seconds * 1e3),
        seconds => format!("{seconds:.2} s"),
    }
}

/// How many times the second the first is, and that in words.
pub fn ratio(one: Duration, other: Duration) -> (f64, String) {
    let ratio = one.div_duration_f64(other);
    (
        ratio,
        format!("{ratio:.2} × ({} against {})", time(one), time(other)),
    )
}

pub fn added(latency: Duration) -> String {
    format!("{} ms", latency.as_millis())
}
