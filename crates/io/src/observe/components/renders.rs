//! The render of a release that is due. Helm runs once for it, and beside the pass, so a slow
//! repository holds up nothing else for long.

use std::time::Duration;

use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use crate::clients::helm::{self, Helm, Purpose, Render};
use crate::clients::kubernetes::Server;
use kedge_base::Backoff;
use kedge_base::problem::Problem;
use kedge_model::{Cluster, Component, CrdPolicy, Redactor, Release, ReleaseName};
use kedge_sys::clock::Clock;

/// `plan` makes only one pass, so the first try is waited for.
const FIRST_RENDER_TIMEOUT: Duration = Duration::from_secs(60);
const RETRIES: Backoff = Backoff::doubling(Duration::from_secs(1), Duration::from_secs(300));

type Outcome = Result<Render, helm::Error>;

pub struct Request<'a> {
    pub server: &'a Server,
    pub cluster: &'a Cluster,
    pub component: &'a Component,
    pub release: &'a Release,
    pub purpose: Purpose,
    pub redactor: &'a Redactor,
    /// Changes with what is rendered.
    pub inputs: String,
    /// Changes with the revision that helm would start from. The CRDs do not depend on it.
    pub release_state: String,
    /// Changes with what the chart may have been missing in the cluster.
    pub cluster_state: String,
}

#[derive(Default)]
pub struct Renders {
    inputs: String,
    /// None for a render of only the CRDs.
    release_state: Option<String>,
    cluster_state: String,
    running: Option<AbortOnDropHandle<Outcome>>,
    /// Until when the first try is waited for, also by the pass after one that was cut short.
    awaited_until: Option<Instant>,
    outcome: Option<Outcome>,
    pub failures: u32,
    retry_at: Option<Instant>,
}

impl Renders {
    /// None while the first try lasts.
    pub async fn get(&mut self, request: Request<'_>) -> Option<&Outcome> {
        let lacked_something = matches!(
            self.outcome,
            Some(
                Ok(Render {
                    is_exact: false,
                    ..
                }) | Err(helm::Error::Refused(_))
            )
        );
        let release_state =
            (request.purpose != Purpose::Crds).then(|| request.release_state.clone());
        let is_outdated = self.release_state != release_state
            || (lacked_something && self.cluster_state != request.cluster_state);
        let has_crds = request.purpose == Purpose::Crds && matches!(self.outcome, Some(Ok(_)));
        if self.inputs != request.inputs || (is_outdated && !has_crds) {
            let inputs = request.inputs.clone();
            let cluster_state = request.cluster_state.clone();
            *self = Self {
                inputs,
                release_state,
                cluster_state,
                running: Some(start(&request)),
                awaited_until: Some(Instant::now() + FIRST_RENDER_TIMEOUT),
                ..Self::default()
            };
        } else if self
            .retry_at
            .take_if(|time| *time <= Instant::now())
            .is_some()
        {
            self.running = Some(start(&request));
        }
        self.collect().await;
        self.outcome.as_ref()
    }

    async fn collect(&mut self) {
        let Some(running) = &mut self.running else {
            return;
        };
        let deadline = self.awaited_until.unwrap_or_else(Instant::now);
        let Ok(ended) = tokio::time::timeout_at(deadline, running).await else {
            return;
        };
        let outcome = ended.expect("a render does not panic");
        if outcome.is_err() {
            self.retry_at = Some(Instant::now() + RETRIES.delay(self.failures, &self.inputs));
            self.failures += 1;
        }
        self.running = None;
        self.awaited_until = None;
        self.outcome = Some(outcome);
    }
}

fn start(request: &Request) -> AbortOnDropHandle<Outcome> {
    let server = request.server.share();
    let bundle = request.cluster.bundle.clone();
    let purpose = request.purpose;
    let component = request.component.clone();
    let release = request.release.clone();
    let redactor = request.redactor.clone();
    let declared: Vec<_> = request
        .cluster
        .control_planes()
        .filter_map(|node| node.ip)
        .collect();
    AbortOnDropHandle::new(tokio::spawn(async move {
        let unavailable = |problem: Problem| helm::Error::Interrupted(problem.to_string());
        // A node with several networks may advertise an address that kedge cannot reach.
        let advertised = server
            .advertised_address()
            .await
            .map_err(|error| unavailable(error.into()))?;
        let address = advertised
            .filter(|it| declared.contains(it))
            .or(declared.first().copied())
            .or(advertised);
        let address = address
            .ok_or_else(|| unavailable(Problem::new("the API server's address is not known")))?;
        let name = ReleaseName {
            namespace: &component.namespace,
            name: &component.name,
        };
        let helm = Helm::open(
            &bundle,
            address,
            Clock::System.now(),
            name,
            component.timeout,
            &redactor,
        )
        .await;
        let helm = helm.map_err(unavailable)?;
        let chart = helm.fetch(&release).await.map_err(unavailable)?;
        let mut render = helm.render(&server, &chart, &release, purpose).await?;
        if component.crds != CrdPolicy::Skip {
            render.crds = helm.crds(&server, &chart, &release).await?;
        }
        Ok(render)
    }))
}
