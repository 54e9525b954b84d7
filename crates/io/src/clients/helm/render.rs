//! What a chart would make, found without a write.

use super::program::{Error, Run};
use super::{Fetched, Helm, contents, with_values};
use crate::clients::kubernetes::Server;
use kedge_base::problem::Problem;
use kedge_model::{Contents, Manifest, Release, Version, Vocabulary};

/// The first with `--take-ownership`.
const TAKES_OWNERSHIP: Version = Version::new(3, 17, 0);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Install,
    Upgrade,
    /// The release is as Git has it, so only `crds/` is wanted.
    Crds,
}

pub struct Render {
    /// None if only the CRDs were wanted.
    pub contents: Option<Contents>,
    /// Empty until `crds` has been asked.
    pub crds: Vec<Manifest>,
    /// False if the cluster lacks one of the chart's kinds, so that the chart had to be rendered
    /// apart from it.
    pub is_exact: bool,
}

impl Helm<'_> {
    /// What `install` would apply now.
    pub async fn dry_run(
        &self,
        server: &Server,
        chart: &Fetched,
        release: &Release,
        purpose: Purpose,
    ) -> Result<Contents, Error> {
        self.redacted(match self.try_upgrade(chart, release).await {
            Err(error) if finds_others_object(&error) => {
                self.apart(server, chart, release, purpose).await
            }
            contents => contents,
        })
    }

    /// As `dry_run`, but also before the CRDs that the chart needs are there.
    pub async fn render(
        &self,
        server: &Server,
        chart: &Fetched,
        release: &Release,
        purpose: Purpose,
    ) -> Result<Render, Error> {
        let mut render = Render {
            contents: None,
            crds: Vec::new(),
            is_exact: true,
        };
        if purpose != Purpose::Crds {
            let contents = match self.try_upgrade(chart, release).await {
                Err(error) if lacks_kind(&error) || finds_others_object(&error) => {
                    render.is_exact = false;
                    self.apart(server, chart, release, purpose).await
                }
                contents => contents,
            };
            render.contents = Some(self.redacted(contents)?);
        }
        Ok(render)
    }

    /// Without helm's checks against the cluster.
    async fn apart(
        &self,
        server: &Server,
        chart: &Fetched,
        release: &Release,
        purpose: Purpose,
    ) -> Result<Contents, Error> {
        let flag = (purpose == Purpose::Upgrade).then_some("--is-upgrade");
        let text = self.template(server, chart, release, flag).await?;
        contents::of_text(&text, self.release).map_err(Error::Refused)
    }

    /// What is under `crds/`, in the chart and in those of its subcharts that the values enable.
    pub async fn crds(
        &self,
        server: &Server,
        chart: &Fetched,
        release: &Release,
    ) -> Result<Vec<Manifest>, Error> {
        let objects = async |flag| {
            let text = self.template(server, chart, release, flag).await?;
            contents::objects(&text, self.release.namespace, &mut Vocabulary::default())
                .map_err(Error::Refused)
        };
        let show = self
            .program
            .run(super::SHORTEST_RUN)
            .args(["show", "crds"])
            .arg(&chart.0);
        if show.output().await?.trim().is_empty() {
            return Ok(Vec::new());
        }
        // Helm prints them first.
        let mut all = self.redacted(objects(Some("--include-crds")).await)?;
        let others = self.redacted(objects(None).await)?;
        all.truncate(all.len().saturating_sub(others.len()));
        // Of two copies, helm creates the first.
        let mut seen = std::collections::BTreeSet::new();
        all.retain(|manifest| seen.insert(manifest.id.clone()));
        Ok(all)
    }

    async fn try_upgrade(&self, chart: &Fetched, release: &Release) -> Result<Contents, Error> {
        // Only a dry run gets this. The real one takes no more than kedge has handed over.
        let takes_ownership = self.program.version >= TAKES_OWNERSHIP;
        let printed = self
            .upgrade(chart, release)
            .args(takes_ownership.then_some("--take-ownership"))
            .args(["--dry-run=server", "--output=json"])
            .output()
            .await?;
        let printed = serde_json::from_str(&printed)
            .ok()
            .filter(|it: &serde_json::Value| it["name"].is_string());
        let printed = printed.ok_or(Error::Interrupted(
            "helm's dry run printed no release".into(),
        ))?;
        contents::of_release(&printed, self.release).map_err(Error::Refused)
    }

    async fn template(
        &self,
        server: &Server,
        chart: &Fetched,
        release: &Release,
        flag: Option<&str>,
    ) -> Result<String, Error> {
        let capabilities = server.capabilities().await;
        let (version, served) =
            capabilities.map_err(|error| Error::Interrupted(Problem::from(error).message))?;
        let run = |mode: &str| -> Run {
            let mut run = with_values(self.on_release("template").arg(&chart.0), release)
                .arg(mode)
                .args(flag);
            // Helm 4 would take a listed CRD that exists for a conflict. The real install checks
            // ownership itself.
            if self.program.version.minor().major >= 4 {
                run = run.arg("--take-ownership");
            }
            run.args(["--kube-version", &version])
                .args(served.iter().map(|api| format!("--api-versions={api}")))
        };
        // Only the first lets a chart `lookup`, but with it helm 4 wants every kind to be served.
        match run("--dry-run=server").output().await {
            Err(error) if lacks_kind(&error) => run("--dry-run=client").output().await,
            printed => printed,
        }
    }
}

fn lacks_kind(error: &Error) -> bool {
    matches!(error, Error::Refused(message) if message.contains("no matches for kind"))
}

fn finds_others_object(error: &Error) -> bool {
    error.to_string().contains("cannot be imported")
}
