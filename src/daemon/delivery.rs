//! Delivers to one receiver in the background, in order and with retries, so that no pass ever
//! waits for it.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use secrecy::{ExposeSecret, SecretString};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio::time::sleep;
use url::Url;

use crate::source::{read_secret, read_text};
use kedge_base::Backoff;
use kedge_base::problem::Problem;
use kedge_io::clients::Sockets;
use kedge_io::clients::hooks::{Hook, Payload};
use kedge_model::Trust;

const QUEUE: usize = 1000;
/// What one pass finds goes out together.
const BATCH_DELAY: Duration = Duration::from_millis(200);
const RETRIES: Backoff = Backoff::doubling(Duration::from_secs(1), Duration::from_secs(300));
/// About an hour.
const TRIES: u32 = 20;

/// Once dropped, it still delivers what it was given.
pub struct DeliveryQueue<T> {
    pub name: String,
    queue: mpsc::Sender<T>,
    lost: Arc<AtomicU64>,
    /// Given, and not accepted by the receiver, whether lost or still waiting.
    outstanding: Arc<AtomicU64>,
    task: JoinHandle<()>,
}

pub fn hook(
    url: &SecretString,
    token_file: Option<&Path>,
    ca_file: Option<&Path>,
) -> Result<Hook, Problem> {
    let url = Url::parse(url.expose_secret().trim())
        .ok()
        .filter(|url| ["http", "https"].contains(&url.scheme()));
    let url =
        url.ok_or_else(|| Problem::new("expected a URL that starts with https:// or http://"))?;
    if !url.username().is_empty() || url.password().is_some() {
        return Err(
            Problem::new("the URL holds a user or password").hint("use `tokenFile` instead")
        );
    }
    let trust = ca_file
        .map(read_text)
        .transpose()?
        .map_or(Trust::SystemRoots, |pem| Trust::Authority(pem.to_string()));
    let url = if url.path() == "/" {
        url.as_str().trim_end_matches('/')
    } else {
        url.as_str()
    };
    let hook = Hook::new(
        &Sockets,
        url.into(),
        token_file.map(read_secret).transpose()?,
        trust,
    );
    hook.map_err(|fault| Problem::new(fault.to_string()))
}

impl<T: Send + Sync + 'static> DeliveryQueue<T> {
    /// `compose` makes one payload of the first few items, and says how many.
    pub fn spawn(
        name: String,
        hook: Hook,
        compose: impl Fn(&[T]) -> (Payload, usize) + Send + 'static,
    ) -> Self {
        let (queue, mut incoming) = mpsc::channel(QUEUE);
        let lost = Arc::<AtomicU64>::default();
        let outstanding = Arc::<AtomicU64>::default();
        let mut destination = Destination {
            name: name.clone(),
            hook,
            lost: lost.clone(),
            outstanding: outstanding.clone(),
            is_down: false,
        };
        let task = tokio::spawn(async move {
            while let Some(first) = incoming.recv().await {
                sleep(BATCH_DELAY).await;
                let mut items = vec![first];
                items.extend(std::iter::from_fn(|| incoming.try_recv().ok()));
                while !items.is_empty() {
                    let (payload, count) = compose(&items);
                    destination
                        .deliver(&payload, items.drain(..count).count())
                        .await;
                }
            }
        });
        Self {
            name,
            queue,
            lost,
            outstanding,
            task,
        }
    }

    pub fn send(&self, item: T) {
        self.outstanding.fetch_add(1, Relaxed);
        if self.queue.try_send(item).is_err() {
            self.lost.fetch_add(1, Relaxed);
        }
    }

    pub fn undelivered(&self) -> u64 {
        self.lost.load(Relaxed)
    }

    pub fn is_all_delivered(&self) -> bool {
        self.outstanding.load(Relaxed) == 0
    }

    /// Ends when all is delivered.
    pub fn shutdown(self) -> JoinHandle<()> {
        self.task
    }
}

struct Destination {
    name: String,
    hook: Hook,
    lost: Arc<AtomicU64>,
    outstanding: Arc<AtomicU64>,
    is_down: bool,
}

impl Destination {
    /// A failure is only logged, since an alert about it would take the same way.
    async fn deliver(&mut self, payload: &Payload, items: usize) {
        for attempt in 0..TRIES {
            let outcome = self.hook.post(payload).await;
            let name = &self.name;
            match (
                std::mem::replace(&mut self.is_down, outcome.is_err()),
                &outcome,
            ) {
                (false, Err(why)) => tracing::error!(
                    event = "undelivered",
                    "cannot deliver to {name}: {}",
                    why.reason
                ),
                (true, Ok(())) => {
                    tracing::info!(event = "delivered", "deliveries to {name} go through again")
                }
                _ => {}
            }
            match outcome {
                Ok(()) => {
                    self.outstanding.fetch_sub(items as u64, Relaxed);
                    return;
                }
                Err(why) if why.is_final => break,
                Err(_) => sleep(RETRIES.delay(attempt, name)).await,
            }
        }
        self.lost.fetch_add(items as u64, Relaxed);
    }
}
