//! Steps on a component.

use super::{Done, OnCluster, not_yet};
use crate::clients::helm::Helm;
use crate::clients::kubernetes::{Manager, Server};
use crate::model::{Manifest, Setback, SetbackKind, Task, Work};

impl OnCluster<'_> {
    pub(super) async fn work(&self, work: &Work) -> Done {
        let secrets = self.cluster.component(&work.name).map(|component| &component.secrets);
        self.attempt(work).await.map_err(|Setback { kind, reason }| Setback {
            kind,
            reason: secrets.map_or(reason.clone(), |secrets| secrets.scrub(&reason)),
        })
    }

    async fn attempt(&self, work: &Work) -> Done {
        let Work { name, namespace, revision, task, .. } = work;
        let server = self.clients.kubernetes.at(work.server);
        let helm = || Helm::open(&self.cluster.bundle, work.server, self.clock.now(), (namespace, name), work.timeout);
        match task {
            Task::Record(_) => begin(&server, work).await,
            Task::Forget => Ok(server.delete_mark(name).await?),
            Task::Apply(manifests) => {
                apply(&server, work, manifests, Manager::Component(name)).await?;
                match &work.receipt {
                    Some(mark) => Ok(server.set_mark(name, mark).await?),
                    None => Ok(()),
                }
            }
            Task::Restore(manifests) => apply(&server, work, manifests, Manager::Helm).await,
            Task::Delete(objects) => {
                for id in objects {
                    server.delete(id).await?;
                }
                Ok(())
            }
            Task::Install(release, mark) => {
                let helm = helm().await?;
                let chart = helm.fetch(release).await?;
                begin(&server, work).await?;
                Ok(helm.install(&chart, release, mark).await?)
            }
            Task::RollBack(to) => {
                let helm = helm().await?;
                begin(&server, work).await?;
                Ok(helm.roll_back(*to).await?)
            }
            Task::Uninstall => {
                let helm = helm().await?;
                begin(&server, work).await?;
                Ok(helm.uninstall().await.map_err(|error| Setback { kind: SetbackKind::Failed, ..error.into() })?)
            }
            Task::Unlock => Ok(server.unlock(namespace, name, revision.unwrap_or_default()).await?),
        }
    }
}

/// Checks that nobody else has turned to the release, and writes the mark.
async fn begin(server: &Server, work: &Work) -> Done {
    if work.task.needs_helm() || matches!(work.task, Task::Restore(_)) {
        let latest = server.revisions(&work.namespace, &work.name).await?.pop();
        let is_going = latest.as_ref().is_some_and(|latest| latest.status == "uninstalling");
        if latest.map(|latest| latest.number) != work.revision || (is_going && !matches!(work.task, Task::Uninstall)) {
            return Err(not_yet("the release has changed meanwhile"));
        }
    }
    match &work.mark {
        Some(mark) => Ok(server.set_mark(&work.name, mark).await?),
        None => Ok(()),
    }
}

/// One object's refusal does not keep the others from being put right.
async fn apply(server: &Server, work: &Work, manifests: &[Manifest], manager: Manager<'_>) -> Done {
    begin(server, work).await?;
    let mut outcome = Ok(());
    for manifest in manifests {
        let applied = server.apply(manifest, manager).await.map_err(|error| {
            let kind = match () {
                _ if error.is_refusal() => SetbackKind::Rejected,
                _ if error.is_early() => SetbackKind::NotYet,
                _ => SetbackKind::Failed,
            };
            Setback { kind, reason: format!("{}: {}", manifest.id, Setback::from(error).reason) }
        });
        outcome = outcome.and(applied);
    }
    outcome
}
