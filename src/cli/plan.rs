//! `kedge plan`

use std::process::ExitCode;

use super::site::{self, StateDir};
use super::{Global, Outcome, output};
use crate::model::Orders;
use crate::reconcile::{self, Input};
use crate::report::Report;

pub async fn run(state_dir: StateDir, global: &Global) -> Outcome {
    let input = Input::new(site::load(global)?, Orders { attended: true, ..Orders::default() });
    let report = Report::of_all(&reconcile::plan(&state_dir.preview(&input.desired), &input, input.scopes()).await);
    output::report(&report, global.json);
    Ok(ExitCode::from(report.exit_code()))
}
