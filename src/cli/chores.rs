//! `kedge reboot` and `kedge replace`

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Args;

use super::apply::ConfirmArgs;
use super::{ConfigFile, Global, Outcome, output, site, status};
use crate::daemon::{config, control};
use crate::orders::{Batch, Request};
use crate::reconcile::Input;
use kedge_base::problem::Problem;
use kedge_model::{Chore, RunOptions};

#[derive(Args)]
pub struct Reboot {
    /// The nodes to reboot
    #[arg(required_unless_present = "cluster", value_name = "NODE")]
    nodes: Vec<String>,
    /// Every node of this cluster
    #[arg(long, value_name = "NAME")]
    cluster: Option<String>,
    #[command(flatten)]
    common: Common,
}

#[derive(Args)]
pub struct Replace {
    /// The node whose VM is destroyed and made again
    node: String,
    /// Consent to losing all that is on the VM, but for its kept disks
    #[arg(long)]
    allow_destroy: bool,
    #[command(flatten)]
    common: Common,
}

#[derive(Args)]
struct Common {
    /// Ask the daemon that has this config, and do not wait [default: do it now, from the working tree]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Do not wait for the maintenance window
    #[arg(long)]
    now: bool,
    /// Take back what the daemon has been asked, if it has not gone too far
    #[arg(long, conflicts_with = "now")]
    cancel: bool,
    #[command(flatten)]
    confirm: ConfirmArgs,
}

pub async fn reboot(
    Reboot {
        nodes,
        cluster,
        common,
    }: Reboot,
    global: &Global,
) -> Outcome {
    let request = Request {
        cluster,
        ..common.request(Chore::Reboot, nodes, true)
    };
    common.run(request, global).await
}

pub async fn replace(
    Replace {
        node,
        allow_destroy,
        common,
    }: Replace,
    global: &Global,
) -> Outcome {
    let request = common.request(Chore::Replace, vec![node], allow_destroy);
    common.run(request, global).await
}

impl Common {
    fn request(&self, chore: Chore, nodes: Vec<String>, is_agreed: bool) -> Request {
        Request {
            chore,
            nodes,
            cluster: None,
            is_agreed,
            is_urgent: self.now,
            cancels: self.cancel,
        }
    }

    async fn run(self, request: Request, global: &Global) -> Outcome {
        if self.config.is_some() || self.cancel {
            let path = self.config.unwrap_or(config::DEFAULT_PATH.into());
            return status::after(
                control::Request::Order(request),
                ConfigFile { path },
                global,
            )
            .await;
        }
        let desired = site::load(global)?;
        let options = RunOptions {
            interactive: true,
            allow_disruptive: true,
            allow_destructive: request.chore == Chore::Replace && request.is_agreed,
            ignore_window: request.is_urgent,
            orders_only: true,
            ..RunOptions::default()
        };
        let mut input = Input::new(desired, options);
        let state_dir = &self.confirm.state_dir;
        let batch = Batch::of(&request, &state_dir.preview(&input.desired), &input).await?;
        if let Some(began) = batch.resumed {
            let began = began.format("%Y-%m-%d %H:%MZ");
            output::note(&Problem::new(format!(
                "this carries on with the same command of {began}, and does no node twice"
            )));
        }
        input.options = input.options.with_orders(&batch.orders);
        let work = (batch.scopes.clone(), input);
        let remaining = self
            .confirm
            .carry_out(work, |_| Ok(()), Some(&batch), global)
            .await?;
        if !Batch::is_done(&remaining) {
            return Ok(ExitCode::from(remaining.exit_code()));
        }
        if !remaining.in_sync && !global.json {
            output::print("Done. `kedge plan` shows what else is due.\n");
        }
        Ok(ExitCode::from(u8::from(remaining.has_errors())))
    }
}
