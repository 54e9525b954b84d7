//! `kedge history`

use std::process::ExitCode;

use clap::Args;

use super::{ConfigFile, Global, Outcome, output};
use crate::daemon::control::{self, Request, Selection};
use crate::journal::DiskJournal;
use crate::model::Event;
use crate::report::text;

#[derive(Args)]
pub struct Arguments {
    /// Only this cluster's events
    cluster: Option<String>,
    /// How many of the newest events to show
    #[arg(long, short = 'n', default_value_t = 200)]
    limit: usize,
    #[command(flatten)]
    config: ConfigFile,
}

pub async fn run(Arguments { cluster, limit, config }: Arguments, global: &Global) -> Outcome {
    let (config, selection) = (config.read()?, Selection { limit, cluster });
    let events: Vec<Event> = match control::ask(&config, &Request::History(selection.clone())).await {
        Err(_) if DiskJournal::is_in(&config.state_dir) => selection.from(&DiskJournal::open(&config.state_dir)?),
        answer => answer?,
    };
    if global.json {
        output::json(&events);
    } else {
        let line = |event: &Event| format!("{}  {}\n", event.time.format("%Y-%m-%d %H:%M:%SZ"), text::event(event));
        output::print(events.iter().map(line).collect::<String>());
    }
    Ok(ExitCode::SUCCESS)
}
