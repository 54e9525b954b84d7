//! Polling a task for its exit status.

use std::time::Duration;

use http::Method;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use tokio::time::Instant;

use super::{Error, Params, ProxmoxClient, text};
use kedge_base::Backoff;

/// How long a task's host may be unreachable before the task's result counts as unknown.
const LONGEST_OUTAGE: Duration = Duration::from_secs(60);

impl ProxmoxClient {
    /// Makes a call and, if it starts a task, waits for that to succeed.
    pub(super) async fn perform(
        &self,
        method: Method,
        path: &str,
        params: Params<'_>,
    ) -> Result<(), Error> {
        match self
            .call(method, path, params)
            .await?
            .as_str()
            .filter(|reply| reply.starts_with("UPID:"))
        {
            Some(upid) => self.wait_for_task(upid).await,
            None => Ok(()),
        }
    }

    pub(super) async fn wait_for_task(&self, upid: &str) -> Result<(), Error> {
        let host = upid.split(':').nth(1).unwrap_or_default();
        let path = format!(
            "nodes/{host}/tasks/{}/status",
            utf8_percent_encode(upid, NON_ALPHANUMERIC)
        );
        // The next clone waits for this one, so the time by which a poll is late adds up.
        let factor = if upid.split(':').nth(5) == Some("qmclone") {
            1.2
        } else {
            1.5
        };
        let backoff = Backoff {
            first: Duration::from_millis(50),
            factor,
            longest: Duration::from_secs(3),
        };
        let mut polls = 0;
        let mut last_reply = Instant::now();
        loop {
            tokio::time::sleep(backoff.delay(polls, upid)).await;
            polls += 1;
            match self.get(&path, &[]).await {
                Ok(task) if task["status"] == "stopped" => {
                    let status = text(&task["exitstatus"]);
                    let succeeded = status == "OK" || status.starts_with("WARNINGS:");
                    return if succeeded {
                        Ok(())
                    } else {
                        Err(Error::Task {
                            upid: upid.to_owned(),
                            status,
                        })
                    };
                }
                Ok(_) => last_reply = Instant::now(),
                Err(error) if last_reply.elapsed() > LONGEST_OUTAGE => return Err(error),
                Err(_) => {}
            }
        }
    }

    /// The tasks of a type that run on a host. A clone runs on its source's.
    pub async fn active_tasks(&self, host: &str, kind: &str) -> Result<Vec<String>, Error> {
        let filter = [("source", "active".into()), ("typefilter", kind.into())];
        let tasks = self.rows(&format!("nodes/{host}/tasks"), &filter).await?;
        Ok(tasks
            .iter()
            .filter(|task| task["endtime"].is_null())
            .map(|task| text(&task["upid"]))
            .collect())
    }

    /// Waits for those tasks to end, however they do.
    pub async fn wait_for_tasks(&self, host: &str, kind: &str) -> Result<(), Error> {
        for upid in self.active_tasks(host, kind).await? {
            let _ = self.wait_for_task(&upid).await;
        }
        Ok(())
    }
}
