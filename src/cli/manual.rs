//! `kedge completions` and `kedge man`

use std::path::Path;
use std::process::ExitCode;

use clap::CommandFactory;

use super::{Cli, Outcome, output};
use crate::problem::Problem;

pub fn completions(shell: clap_complete::Shell) -> Outcome {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "kedge", &mut script);
    output::print(script);
    Ok(ExitCode::SUCCESS)
}

pub fn man_pages(folder: &Path) -> Outcome {
    let written = std::fs::create_dir_all(folder).and_then(|()| clap_mangen::generate_to(Cli::command(), folder));
    written.map_err(|error| Problem::new(format!("cannot be written: {error}")).in_file(folder.display()))?;
    Ok(ExitCode::SUCCESS)
}
