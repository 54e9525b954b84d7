//! `kedge apply`, and the asking and showing that the other commands which write share with it.

use std::io::IsTerminal;
use std::process::ExitCode;
use std::sync::Arc;

use clap::Args;

use super::site::{self, StateDir};
use super::{Global, Outcome, output};
use crate::backups::Backups;
use crate::daemon::site_lock::SiteLocks;
use crate::orders::Batch;
use crate::reconcile::{self, Context, Input};
use crate::report::{Progress, Report, text};
use kedge_base::problem::{Problem, Problems};
use kedge_io::journal::Bounds;
use kedge_model::{Desired, RunOptions, Scope};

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
    /// Shows the plan, unless `check_plan` refuses it; asks; applies; and shows what remains.
    pub async fn plan_and_apply(
        &self,
        scopes: Vec<Scope>,
        input: Input,
        check_plan: impl FnOnce(&Report) -> Result<(), Problem>,
        global: &Global,
    ) -> Outcome {
        let remaining = self
            .carry_out((scopes, input), check_plan, None, global)
            .await?;
        Ok(ExitCode::from(remaining.exit_code()))
    }

    /// Gives what remains. A `batch` is on record from the first write until nothing of it remains.
    pub async fn carry_out(
        &self,
        (scopes, mut input): (Vec<Scope>, Input),
        check_plan: impl FnOnce(&Report) -> Result<(), Problem>,
        batch: Option<&Batch>,
        global: &Global,
    ) -> Result<Report, Problems> {
        let instead = if input.options.orders_only {
            "ask the daemon, with `--config FILE` on its machine; or run `kedge pause` there first"
        } else {
            "push the change instead, or run `kedge pause` first"
        };
        let site_lock = SiteLocks::default().take(&input.desired);
        let _site_lock = site_lock.map_err(|problem| problem.hint(instead))?;
        input.options.bootstrapped = self.state_dir.bootstrapped(&input.desired);
        let preview = self.state_dir.preview(&input.desired);
        let survey = site::survey(&preview, &mut input, global).await;
        match survey.check_nobody_writes() {
            Err(problem) if input.options.orders_only => return Err(problem.hint(instead).into()),
            outcome => outcome?,
        }
        let plans = reconcile::plan(&preview, &input, scopes.clone()).await;
        drop(preview);
        let planned = Report::of_ordered(&plans);
        match survey.check_is_current() {
            Err(problem) if planned.changes.is_empty() => output::warning(&problem),
            outcome => outcome?,
        }
        check_plan(&planned)?;
        // The journal is to learn even of a site in sync, so that later drift is known for what it
        // is.
        let has_work = !planned.changes.is_empty();
        if !has_work && !planned.in_sync && batch.is_none() {
            output::report(&planned, global.json);
            return Ok(planned);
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
            return Ok(planned);
        }
        let progress = Arc::new(Progress::default());
        let context = Context::on_disk(
            &self.state_dir.of(&input.desired)?,
            Bounds::default(),
            progress.clone(),
        )?;
        if let Some(batch) = batch {
            batch.begin(&context);
        }
        let desired = input.desired.clone();
        let work = (input, scopes);
        let remaining = survey.apply(&context, site::identity(), work, &plans, output::warning);
        let remaining = remaining.await.map(|plans| Report::of_ordered(&plans));
        if batch.is_some_and(|batch| remaining.as_ref().is_ok_and(|it| batch.is_spent(it))) {
            context.journal.set_unfinished_orders(None);
        }
        if has_work {
            copy_snapshots(&context, &desired).await;
        }
        context.journal.flush();
        context.maintain_journal();
        progress.clear();
        let remaining = remaining?;
        if has_work && !global.json {
            output::print(if remaining.changes.is_empty() {
                "\n"
            } else {
                "\nWhat remains:\n\n"
            });
        }
        output::report(&remaining, global.json);
        Ok(remaining)
    }
}

/// Those that were taken before its changes. The next command catches up with what fails.
async fn copy_snapshots(context: &Context, desired: &Desired) {
    for cluster in desired.clusters.values() {
        let backups = Backups::of(context, cluster);
        if !backups.worth_copying().is_empty()
            && let Err(problem) = backups.copy_to_s3(&Default::default()).await
        {
            output::warning(&problem);
        }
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
