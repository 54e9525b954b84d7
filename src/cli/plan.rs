//! `kedge plan`

use std::process::ExitCode;

use clap::Args;

use super::site::{self, StateDir};
use super::{Global, Outcome, output};
use crate::reconcile::{self, Input};
use crate::report::{Report, markdown};
use kedge_model::RunOptions;

#[derive(Args)]
pub struct Arguments {
    /// Print Markdown, for a pull request
    #[arg(long, conflicts_with = "json")]
    markdown: bool,
    #[command(flatten)]
    state_dir: StateDir,
}

pub async fn run(
    Arguments {
        markdown,
        state_dir,
    }: Arguments,
    global: &Global,
) -> Outcome {
    let desired = site::load(global)?;
    let options = RunOptions {
        interactive: true,
        bootstrapped: state_dir.bootstrapped(&desired),
        ..RunOptions::default()
    };
    let input = Input::new(desired, options);
    let report = Report::of_all(
        &reconcile::plan(&state_dir.preview(&input.desired), &input, input.scopes()).await,
    );
    if markdown {
        output::print(markdown::plan(&report));
        output::findings(&report);
    } else {
        output::report(&report, global.json);
    }
    Ok(ExitCode::from(report.exit_code()))
}
