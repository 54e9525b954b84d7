//! `kedge history`

use std::process::ExitCode;

use chrono::TimeDelta;
use clap::Args;

use super::{ConfigFile, Global, Outcome, output};
use crate::daemon::control::{self, Request, Selection};
use crate::report::text;
use kedge_base::Time;
use kedge_io::journal::DiskJournal;
use kedge_model::Event;
use kedge_sys::clock::Clock;

#[derive(Args)]
pub struct Arguments {
    /// Only this cluster's events
    cluster: Option<String>,
    /// The same, as a flag
    #[arg(long = "cluster", value_name = "CLUSTER", conflicts_with = "cluster")]
    named_cluster: Option<String>,
    /// Only events of objects with these words in their name, such as demo-w1, 5001021 or ha-rule
    #[arg(long, value_name = "WORDS")]
    object: Option<String>,
    /// Only from this time on: an age such as 2h, or 2026-12-24, or "2026-12-24 18:00" (UTC, unless it has an offset)
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<Time>,
    /// Only before this time
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    until: Option<Time>,
    /// How many of the newest events to show
    #[arg(long, short = 'n', default_value_t = 200)]
    limit: usize,
    #[command(flatten)]
    config: ConfigFile,
}

pub async fn run(arguments: Arguments, global: &Global) -> Outcome {
    let Arguments {
        cluster,
        named_cluster,
        object,
        since,
        until,
        limit,
        config,
    } = arguments;
    let config = config.read()?;
    let selection = Selection {
        limit,
        cluster: cluster.or(named_cluster),
        object,
        since,
        until,
    };
    let events: Vec<Event> = match control::ask(&config, &Request::History(selection.clone())).await
    {
        Err(_) if DiskJournal::is_in(&config.state_dir) => {
            selection.from(&DiskJournal::open_for_reading(&config.state_dir)?)
        }
        answer => answer??,
    };
    if global.json {
        output::json(&events);
    } else {
        let line = |event: &Event| {
            format!(
                "{}  {}\n",
                event.time.format("%Y-%m-%d %H:%M:%SZ"),
                text::event(event)
            )
        };
        output::print(events.iter().map(line).collect::<String>());
    }
    Ok(ExitCode::SUCCESS)
}

fn parse_time(text: &str) -> Result<Time, &'static str> {
    let age = humantime::parse_duration(text.trim_end_matches("ago"))
        .ok()
        .and_then(|age| TimeDelta::from_std(age).ok());
    let completed = |rest| format!("{}{rest}", text.trim()).parse().ok();
    (age.and_then(|age| Clock::System.now().checked_sub_signed(age)))
        .or_else(|| {
            ["", "Z", ":00Z", " 00:00:00Z"]
                .into_iter()
                .find_map(completed)
        })
        .ok_or("expected an age such as 2h, or a time such as 2026-12-24 or \"2026-12-24 18:00\"")
}
