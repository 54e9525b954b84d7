//! `kedge status`, and `sync`, `reload`, `pause`, `resume` and `approve`, which show the status that they
//! lead to.

use std::process::ExitCode;

use console::style;

use super::{ConfigFile, Global, Outcome, output};
use crate::daemon::control::{self, Request};
use crate::report::{Status, text};

pub async fn after(request: Request, config: ConfigFile, global: &Global) -> Outcome {
    let status: Status = control::ask_by_file(&config.path, &request).await??;
    if global.json {
        output::json(&status)
    } else {
        show(&status)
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
    let verdict = if status.report.in_sync && !status.paused {
        verdict.green()
    } else {
        verdict.yellow()
    };
    output::print(format!("{}\n{verdict}\n", style(status.title()).bold()));
    for note in status.notes() {
        output::print(format!("{}\n", style(note).yellow()));
    }
    output::print(format!("\n{}", text::clusters(&status.report)));
    output::report(&status.report, false);
    for warning in status.warnings.iter() {
        output::warning(warning);
    }
    output::errors(&status.problems(), false);
}
