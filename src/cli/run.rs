//! `kedge run`

use std::process::ExitCode;
use std::sync::Arc;

use futures::FutureExt;
use tokio::signal::unix::SignalKind;

use super::{ConfigFile, Outcome, listen_for, stop_signal};
use crate::daemon::{Daemon, systemd};
use crate::report::log::Log;
use crate::source::find_keys;

pub async fn run(config: ConfigFile) -> Outcome {
    let stop = stop_signal()?;
    let mut hangups = listen_for(SignalKind::hangup())?;
    let daemon = Daemon::open(config.read()?, Arc::new(find_keys), Arc::new(Log))?;
    tracing::info!(
        event = "started",
        url = daemon.url(),
        "kedge {} has started",
        env!("CARGO_PKG_VERSION")
    );
    let reload = async {
        loop {
            hangups.recv().await;
            // The daemon alerts on a failure itself.
            systemd::reloading(|| drop(daemon.reload()));
        }
    };
    tokio::select! {
        outcome = daemon.run(stop.map(|()| systemd::stopping())) => outcome?,
        never = systemd::notify_loop(&daemon) => match never {},
        () = reload => {}
    }
    tracing::info!(event = "stopped", "kedge has stopped");
    Ok(ExitCode::SUCCESS)
}
