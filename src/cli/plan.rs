//! `kedge plan`

use std::process::ExitCode;

use clap::Args;

use super::site::{self, StateDir};
use super::{Global, Outcome, output};
use crate::reconcile::{self, Input};
use crate::report::{Report, hosts, markdown};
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
    let mut input = Input::new(desired, options);
    let context = state_dir.preview(&input.desired);
    if let Err(problem) = site::survey(&context, &mut input, global)
        .await
        .check_is_current()
    {
        output::warning(&problem);
    }
    let report = Report::of_all(&reconcile::plan(&context, &input, input.scopes()).await);
    if markdown {
        output::print(markdown::plan(&report));
        output::findings(&report);
    } else {
        if !global.json {
            output::print(hosts::text(&report));
        }
        output::report(&report, global.json);
    }
    Ok(ExitCode::from(report.exit_code()))
}
