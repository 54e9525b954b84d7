//! `kedge demo`

use std::process::ExitCode;

use clap::Args;
use console::style;
use serde_json::json;

use super::{Global, Outcome, output, stop_signal};
use crate::demo::{self, Line};
use kedge_base::problem::Problem;

#[derive(Args)]
pub struct Arguments {
    /// Leave the simulator and the daemon running, and print commands to try
    #[arg(long)]
    keep: bool,
}

pub async fn run(Arguments { keep }: Arguments, global: &Global) -> Outcome {
    let stop = stop_signal()?;
    let dir = tempfile::Builder::new().prefix("kedge-demo-").tempdir();
    let dir =
        dir.map_err(|error| Problem::new(format!("cannot make a temporary directory: {error}")))?;
    demo::play(
        dir.path(),
        keep,
        if global.json { as_json } else { as_text },
        stop,
    )
    .await?;
    Ok(ExitCode::SUCCESS)
}

fn as_text(line: Line) {
    output::print(match line {
        Line::Step(text) => format!("\n{}\n", style(text).bold()),
        Line::Log(text) => format!("  {}\n", style(text).dim()),
        Line::Alert(text) => format!("  {} {text}\n", style("WARN").yellow()),
        Line::Done(text) => format!("{} {text}\n", style("✓").green()),
        Line::Command(text) => format!("  {text}\n"),
    });
}

fn as_json(line: Line) {
    output::print(format!("{}\n", json!(line)));
}
