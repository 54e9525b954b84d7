//! `kedge apply`, and the asking and showing that `restore`, `release` and `destroy` share with it.

use std::io::IsTerminal;
use std::process::ExitCode;
use std::sync::Arc;

use clap::Args;

use super::site::{self, StateDir};
use super::{Global, Outcome, output};
use crate::daemon::site_lock::SiteLocks;
use crate::reconcile::{self, Context, Input};
use crate::report::{Progress, Report, text};
use kedge_base::problem::Problem;
use kedge_io::journal::Bounds;
use kedge_model::{RunOptions, Scope};

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    confirm: ConfirmArgs,
    /// Also consent to changes that lose data or a member
    #[arg(long)]
    allow_destroy: bool,
    /// Agree to the one change with this id
    #[arg(long, value_name = "ID")]
    approve: Vec<String>,
    /// Do not wait for the maintenance window
    #[arg(long)]
    now: bool,
    /// Let halted rollouts and failed components try again
    #[arg(long)]
    resume: bool,
    /// Also consent to marking a running cluster as kedge's, even in observe mode
    #[arg(long)]
    adopt: bool,
}

#[derive(Args)]
pub struct ConfirmArgs {
    /// Do not ask
    #[arg(long, short)]
    yes: bool,
    #[command(flatten)]
    pub state_dir: StateDir,
}

pub async fn run(
    Arguments {
        confirm,
        allow_destroy,
        approve,
        now,
        resume,
        adopt,
    }: Arguments,
    global: &Global,
) -> Outcome {
    let options = RunOptions {
        interactive: true,
        allow_disruptive: true,
        allow_destructive: allow_destroy,
        approved: approve.into_iter().collect(),
        ignore_window: now,
        adopt,
        ..RunOptions::default()
    };
    let mut input = Input::new(site::load(global)?, options);
    if resume {
        reconcile::resume(&confirm.state_dir.preview(&input.desired), &mut input).await;
    }
    confirm
        .plan_and_apply(input.scopes(), input, |_| Ok(()), global)
        .await
}

impl ConfirmArgs {
    /// Shows the plan, unless `vet` refuses it; asks; applies; and shows what remains.
    pub async fn plan_and_apply(
        &self,
        scopes: Vec<Scope>,
        mut input: Input,
        check_plan: impl FnOnce(&Report) -> Result<(), Problem>,
        global: &Global,
    ) -> Outcome {
        let site_lock = SiteLocks::default().take(&input.desired);
        let _site_lock = site_lock.map_err(|problem| {
            problem.hint("push the change instead, or run `kedge pause` first")
        })?;
        input.options.bootstrapped = self.state_dir.bootstrapped(&input.desired);
        let planned = Report::of_all(
            &reconcile::plan(
                &self.state_dir.preview(&input.desired),
                &input,
                scopes.clone(),
            )
            .await,
        );
        check_plan(&planned)?;
        // The journal is to learn even of a site in sync, so that later drift is known for what it
        // is.
        let has_work = !planned.changes.is_empty();
        if !has_work && !planned.in_sync {
            output::report(&planned, global.json);
            return Ok(ExitCode::from(planned.exit_code()));
        }
        if has_work && !global.json {
            output::print(text::plan(&planned));
        }
        if has_work && !self.yes && !confirm_interactively(global) {
            if global.json {
                output::json(&planned)
            } else {
                output::findings(&planned)
            }
            return Ok(ExitCode::from(planned.exit_code()));
        }
        let progress = Arc::new(Progress::default());
        let context = Context::on_disk(
            &self.state_dir.of(&input.desired)?,
            Bounds::default(),
            progress.clone(),
        )?;
        let remaining = Report::of_all(&reconcile::apply(&context, &input, scopes).await);
        context.journal.flush();
        context.maintain_journal();
        progress.clear();
        if has_work && !global.json {
            output::print(if remaining.changes.is_empty() {
                "\n"
            } else {
                "\nWhat remains:\n\n"
            });
        }
        output::report(&remaining, global.json);
        Ok(ExitCode::from(remaining.exit_code()))
    }
}

fn confirm_interactively(global: &Global) -> bool {
    if global.json || !std::io::stdin().is_terminal() {
        eprintln!("Nothing was changed. Give --yes to make these changes.");
        return false;
    }
    eprint!("\nMake these changes? [y/N] ");
    let answer = std::io::stdin()
        .lines()
        .next()
        .and_then(Result::ok)
        .unwrap_or_default();
    ["y", "yes"].contains(&answer.trim().to_lowercase().as_str())
}
