//! `kedge status`, and `sync`, `pause`, `resume` and `approve`, which show the status that they lead to.

use std::process::ExitCode;

use console::style;

use super::{ConfigFile, Global, Outcome, output};
use crate::daemon::control::{self, Request, Status};
use crate::model::Mode;
use crate::problem::{Problem, Problems};
use crate::report::{inert, text};

pub async fn after(request: Request, config: ConfigFile, global: &Global) -> Outcome {
    let status: Status = control::ask(&config.read()?, &request).await?;
    if global.json {
        output::json(&status)
    } else {
        show(&status)
    }
    let sync_failed = matches!(request, Request::Sync) && (status.rejected.is_some() || !status.errors.is_empty());
    Ok(if sync_failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn show(status: &Status) {
    let headline = match (&status.site, &status.commit, &status.summary) {
        (Some(site), Some(commit), Some(summary)) => format!("site {site} at {commit:.8}: {}", inert(summary)),
        _ => "No commit is in force, so nothing is written.".into(),
    };
    output::print(format!("{}\n", style(headline).bold()));
    let notes = [
        (status.paused, "Paused: drift is reported, and not corrected. `kedge resume` goes on."),
        (status.finishing, "A step that began before the pause has yet to end."),
        (
            status.mode == Mode::Observe,
            "The daemon's config says `mode: observe`: drift is reported, and not corrected.",
        ),
        (status.checking, "Checking: what follows may be out of date."),
    ];
    notes.iter().filter(|(holds, _)| *holds).for_each(|(_, note)| output::print(format!("{}\n", style(note).yellow())));
    output::print(format!("\n{}", text::clusters(&status.report)));
    output::report(&status.report, false);
    let rejections = status.rejected.iter().flat_map(|rejected| {
        let explain = |problem: &Problem| format!("commit {:.8} was rejected: {}", rejected.commit, problem.headline());
        rejected
            .errors
            .0
            .iter()
            .map(move |problem| Problem { hint: problem.hint.clone(), ..Problem::new(explain(problem)) })
    });
    output::errors(&Problems(rejections.chain(status.errors.iter().cloned()).collect()), false);
}
