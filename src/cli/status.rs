//! `kedge status`, and `sync`, `reload`, `pause`, `resume`, `approve` and the orders, which show the status that they
//! lead to.

use std::process::ExitCode;

use console::style;

use super::{ConfigFile, Global, Outcome, output};
use crate::daemon::control::{self, Request};
use crate::report::{Status, hosts, text};
use kedge_sys::clock::Clock;

pub async fn after(request: Request, config: ConfigFile, global: &Global) -> Outcome {
    let status: Status = control::ask_by_file(&config.path, &request).await??;
    if global.json {
        output::json(&status)
    } else {
        show(&status)
    }
    if matches!(request, Request::Check) {
        return Ok(ExitCode::from(status.exit_code()));
    }
    let sync_failed = matches!(request, Request::Sync)
        && (status.rejected.is_some() || !status.errors.is_empty());
    Ok(if sync_failed {
        ExitCode::FAILURE
    } else {
        ExitCode::SUCCESS
    })
}

fn show(status: &Status) {
    let verdict = style(status.verdict());
    let verdict = if status.report.in_sync && status.pauses.is_empty() {
        verdict.green()
    } else {
        verdict.yellow()
    };
    output::print(format!("{}\n{verdict}\n", style(status.title()).bold()));
    for note in status.notes() {
        output::print(format!("{}\n", style(note).yellow()));
    }
    output::print(format!("\n{}", text::clusters(&status.report)));
    output::print(hosts::text(&status.report));
    for snapshots in &status.snapshots {
        output::print(snapshots.summary(Clock::System.now()) + "\n");
    }
    output::report(&status.report, false);
    let of_snapshots = status.snapshots.iter().flat_map(|it| &it.errors);
    for warning in status.warnings.iter().chain(of_snapshots) {
        output::warning(warning);
    }
    output::errors(&status.problems(), false);
}
