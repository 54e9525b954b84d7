//! `kedge snapshot`

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::{Args, Subcommand};
use indicatif::{ProgressBar, ProgressStyle};

use super::site::{self, StateDir};
use super::{Global, Outcome, credentials, output};
use crate::backups::{Answer, Backups, Request, Verb};
use crate::daemon::{Config, config, control};
use crate::reconcile::Input;
use crate::report::backups;
use crate::source::find_keys;
use kedge_base::problem::{Problem, Problems};
use kedge_io::snapshots::SnapshotFolder;
use kedge_model::RunOptions;

#[derive(Subcommand)]
pub enum Command {
    /// Take a snapshot now, and copy it to S3; exits 1 if either fails
    Take(Arguments),
    /// List the snapshots, and where each copy is
    List(Arguments),
    /// Decrypt each copy of a snapshot, check it whole, and say what it holds
    Verify {
        #[command(flatten)]
        common: Arguments,
        /// A file, or a name or URL that `list` shows [default: the newest]
        #[arg(long, value_name = "FILE")]
        snapshot: Option<String>,
    },
}

#[derive(Args)]
pub struct Arguments {
    /// The cluster whose etcd it is
    cluster: String,
    /// Ask the daemon that has this config [default: do it here, from the working tree]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    state_dir: StateDir,
}

pub async fn run(command: Command, global: &Global) -> Outcome {
    let (arguments, verb, doing) = match command {
        Command::Take(arguments) => (arguments, Verb::Take, "Saving"),
        Command::List(arguments) => (arguments, Verb::List, "Listing"),
        Command::Verify { common, snapshot } => {
            (common, Verb::Verify(snapshot.map(absolute)), "Reading")
        }
    };
    let request = Request {
        cluster: arguments.cluster.clone(),
        verb,
    };
    let bar = progress(doing);
    let answer = arguments.answer(&request, &bar, global).await;
    bar.finish_and_clear();
    let answer = answer?;
    match &answer {
        _ if global.json => output::json(&answer),
        Answer::Listing(listing) => {
            output::print(backups::listing(listing));
            output::errors(&Problems(listing.errors.clone()), false);
        }
        Answer::Verified { verified } => {
            output::print(String::from_iter(verified.iter().map(backups::verdict)))
        }
    }
    let has_failed = matches!(answer, Answer::Listing(listing) if !listing.errors.is_empty());
    Ok(ExitCode::from(u8::from(has_failed)))
}

impl Arguments {
    async fn answer(
        &self,
        request: &Request,
        bar: &ProgressBar,
        global: &Global,
    ) -> Result<Answer, Problems> {
        if let Some(path) = &self.config {
            match control::ask_by_file(path, &control::Request::Snapshot(request.clone())).await {
                Ok(answer) => return Ok(answer?),
                Err(problem) => bar.suspend(|| {
                    output::note(&Problem::new(format!(
                        "{}; going on without it",
                        problem.message
                    )))
                }),
            }
        }
        let input = Input::new(
            bar.suspend(|| site::load_for_login(global))?,
            RunOptions::default(),
        );
        let cluster = input.desired.cluster(&self.cluster)?;
        let known = match request.verb {
            Verb::Take => credentials::control_planes(cluster, &input).await?,
            _ => Vec::new(),
        };
        let context = self.state_dir.preview(&input.desired);
        let backups = Backups {
            other_folders: daemon_s_folder(self.config.as_ref())?,
            on_progress: &|bytes| bar.inc(bytes),
            ..Backups::of(&context, cluster)
        };
        Ok(request.answer(&backups, &known, &find_keys).await?)
    }
}

/// That of the installed daemon, unless another's config is given.
pub fn daemon_s_folder(config: Option<&PathBuf>) -> Result<Vec<SnapshotFolder>, Problem> {
    let config = match config {
        Some(path) => Some(Config::read(path)?),
        None => Config::read(config::DEFAULT_PATH.as_ref()).ok(),
    };
    Ok(Vec::from_iter(
        config.map(|config| SnapshotFolder::new(&config.state_dir)),
    ))
}

/// The daemon has another working directory.
fn absolute(wanted: String) -> String {
    std::fs::canonicalize(&wanted).map_or(wanted, |path| path.display().to_string())
}

/// Shown only on a terminal.
pub fn progress(doing: &'static str) -> ProgressBar {
    let style = ProgressStyle::with_template("{spinner:.cyan} {msg} {bytes} {elapsed:.dim}");
    let bar = ProgressBar::new_spinner().with_style(style.expect("a valid template"));
    bar.enable_steady_tick(Duration::from_millis(120));
    bar.with_message(doing)
}
