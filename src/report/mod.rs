//! Saying it to people and to scripts: plans, status, progress, logs, metrics and the page.

pub mod backups;
pub mod hosts;
pub mod log;
pub mod markdown;
pub mod metrics;
pub mod page;
mod progress;
mod status;
mod summary;
pub mod text;
mod versions;

pub use backups::BackupReport;
pub use progress::Progress;
pub use status::{PassReport, PauseReport, Rejected, Status};
pub use summary::{ChangeReport, FindingReport, Report, ScopeReport, WaitReport};

/// Text from Git or a live system, made unable to forge a line or drive the terminal.
pub fn escape_control(text: &str) -> String {
    let is_active =
        |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars()
        .map(|c| {
            if is_active(c) {
                c.escape_default().to_string()
            } else {
                c.to_string()
            }
        })
        .collect()
}

/// As in "1 node" and "2 nodes".
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
