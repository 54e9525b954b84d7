//! The real `helm`, version 3 or 4. It renders and writes: a release's state is read through
//! Kubernetes.

mod charts;
pub(super) mod contents;
mod program;
mod render;

use std::net::Ipv4Addr;
use std::time::Duration;

pub use charts::Fetched;
pub use program::{Error, is_installed};
use program::{Program, Run};
pub use render::{Purpose, Render};
use secrecy::ExposeSecret;

use super::kubernetes;
use kedge_base::Time;
use kedge_base::problem::Problem;
use kedge_base::yaml;
use kedge_machineconfig::Bundle;
use kedge_model::{Redactor, Release, ReleaseMark, ReleaseName, Version};

/// Helm's timeout holds for each hook on its own, so a run may take several.
const TIMEOUTS_IN_A_RUN: u32 = 4;
const SHORTEST_RUN: Duration = Duration::from_secs(300);

/// How an install or upgrade goes about it.
#[derive(Clone, Copy)]
pub(crate) struct Manner {
    /// Only helm 4 can.
    pub is_server_side: bool,
    pub skips_hooks: bool,
}

/// Helm, aimed at one release.
pub struct Helm<'a> {
    program: Program,
    kubeconfig: secrecy::SecretString,
    release: ReleaseName<'a>,
    timeout: Duration,
    redactor: &'a Redactor,
}

impl<'a> Helm<'a> {
    pub async fn open(
        bundle: &Bundle,
        server: Ipv4Addr,
        now: Time,
        release: ReleaseName<'a>,
        timeout: Duration,
        redactor: &'a Redactor,
    ) -> Result<Self, Problem> {
        let credentials =
            bundle.kubernetes_admin(now, longest_run(timeout) + Duration::from_secs(3600))?;
        let kubeconfig =
            credentials.kubeconfig("kedge", &format!("https://{server}:{}", kubernetes::PORT));
        Ok(Self {
            program: Program::find().await?,
            kubeconfig,
            release,
            timeout,
            redactor,
        })
    }

    pub async fn fetch(&self, release: &Release) -> Result<Fetched, Problem> {
        charts::fetch(&self.program, release).await
    }

    /// Returns once the objects are applied and the hooks have run. Readiness is the planner's to
    /// wait for.
    pub(crate) async fn install(
        &self,
        chart: &Fetched,
        release: &Release,
        mark: &ReleaseMark,
        manner: Manner,
    ) -> Result<(), Error> {
        let labels: Vec<_> = mark
            .labels()
            .map(|(key, value)| format!("{key}={value}"))
            .collect();
        self.redacted(
            self.applying(self.upgrade(chart, release), manner.is_server_side)
                .args(manner.skips_hooks.then_some("--no-hooks"))
                .args(["--labels", &labels.join(",")])
                .finish()
                .await,
        )
    }

    pub(crate) async fn roll_back(&self, revision: u32, is_server_side: bool) -> Result<(), Error> {
        self.redacted(
            self.applying(self.on_release("rollback"), is_server_side)
                .arg(revision.to_string())
                .finish()
                .await,
        )
    }

    pub(crate) async fn uninstall(&self) -> Result<(), Error> {
        self.redacted(self.on_release("uninstall").finish().await)
    }

    fn upgrade(&self, chart: &Fetched, release: &Release) -> Run {
        // Without --reset-values, empty values would mean the previous ones.
        // Without --skip-crds, helm 4 would overwrite a CRD that exists, whoever manages it.
        let flags = ["--install", "--reset-values", "--skip-crds"];
        with_values(
            self.on_release("upgrade").arg(&chart.0).args(flags),
            release,
        )
    }

    fn redacted<T>(&self, result: Result<T, Error>) -> Result<T, Error> {
        result.map_err(|error| match error {
            Error::Refused(message) => Error::Refused(self.redactor.error(&message)),
            Error::Interrupted(message) => Error::Interrupted(self.redactor.error(&message)),
        })
    }

    fn on_release(&self, verb: &str) -> Run {
        let timeout = format!("{}s", self.timeout.as_secs().max(1));
        let ReleaseName { namespace, name } = self.release;
        let run = self.program.run(longest_run(self.timeout)).args([
            verb,
            name,
            "--namespace",
            namespace,
        ]);
        run.args(["--timeout", &timeout])
            .private("--kubeconfig", self.kubeconfig.expose_secret())
    }

    /// Client-side, helm overwrites a field that was edited by hand. Server-side it has to be told to.
    fn applying(&self, run: Run, is_server_side: bool) -> Run {
        if self.program.version.minor().major < 4 {
            run
        } else if is_server_side {
            run.args(["--server-side=true", "--force-conflicts"])
        } else {
            run.arg("--server-side=false")
        }
    }
}

pub async fn version() -> Result<Version, Problem> {
    Ok(Program::find().await?.version)
}

fn with_values(run: Run, release: &Release) -> Run {
    run.private(
        "--values",
        &yaml::to_text(&[serde_json::Value::clone(&release.values).into()]),
    )
}

fn longest_run(timeout: Duration) -> Duration {
    (timeout * TIMEOUTS_IN_A_RUN).max(SHORTEST_RUN)
}
