//! The effects of each step that may be due for a component.

use std::collections::BTreeSet;

use secrecy::ExposeSecret;

use super::renders::{Renders, Request};
use super::{Cache, Reader};
use crate::clients::helm::{self, Purpose};
use crate::clients::kubernetes::Error;
use kedge_model::{
    DiffResult, Forecast, LiveComponent, LiveObject, ManagedBy, Redactor, ReleaseName,
};

impl Reader<'_> {
    /// A component that equals Git costs nothing here.
    pub async fn add_effects(
        &self,
        live: &mut LiveComponent,
        cache: &mut Cache,
    ) -> Result<(), Error> {
        let server = self.server;
        let name = ReleaseName {
            namespace: self.namespace().unwrap_or_default(),
            name: self.name,
        };
        live.redactor = Redactor::new(self.name, self.component, self.mark, live.release.as_ref());
        for object in live
            .early
            .iter_mut()
            .chain(&mut live.late)
            .chain(&mut live.released)
        {
            if object.differs() {
                object.effects = server
                    .effects_of_apply(name, std::slice::from_ref(&object.wanted))
                    .await?;
            }
        }
        self.add_render(name, live, cache).await?;
        self.add_rivals(name, live).await?;
        // What moves from the manifests into the chart stays where it is.
        let mut prunables = std::mem::take(&mut live.prunables);
        prunables.retain(|prunable| {
            let id = &prunable.entry.id;
            let recorded = live.crds.record.iter().flat_map(|record| &record.objects);
            let adopted = live.takeover.objects.iter().map(|it| &it.wanted.id);
            let mut in_chart = recorded.map(|it| &it.id).chain(adopted);
            !in_chart.any(|it| it.is(id, !id.is_crd()))
        });
        live.prunables = prunables;
        let prunables: Vec<_> = live
            .prunables
            .iter()
            .map(|prunable| prunable.entry.id.clone())
            .collect();
        live.removal = server.effects_of_delete(name, &prunables).await?;
        if let Some(release) = live
            .release
            .as_ref()
            .filter(|release| release.is_installed())
        {
            let is_dropped = self
                .component
                .is_none_or(|component| component.release.is_none());
            let failed = self
                .mark
                .and_then(|mark| mark.operation.as_ref())
                .filter(|operation| operation.failure.is_some());
            if is_dropped && release.is_of(&self.cluster.site) {
                live.removal
                    .add(&server.effects_of_uninstall(name, release).await?);
            }
            if let Some(to) = failed.and_then(|operation| operation.back_to) {
                live.rollback = server.effects_of_rollback(name, release, to).await?;
            }
        }
        Ok(())
    }

    /// What only the chart can tell: what helm would do, and how the CRDs differ.
    async fn add_render(
        &self,
        name: ReleaseName<'_>,
        live: &mut LiveComponent,
        cache: &mut Cache,
    ) -> Result<(), Error> {
        let wants_crds = self.needs_chart_for_crds(live, &mut cache.crds).await?;
        let Some(request) = self.render_request(live, wants_crds) else {
            // The CRDs are wanted again as soon as helm is done.
            if !live.release.as_ref().is_some_and(|it| it.is_pending()) {
                cache.renders = Renders::default();
            }
            live.crds.unread = wants_crds.then(|| "helm is not on PATH".into());
            return Ok(());
        };
        let render = match cache.renders.get(request).await {
            Some(Ok(render)) => render,
            failed if wants_crds => {
                let error = failed.and_then(|it| it.as_ref().err());
                let why = error.map_or("the chart is being rendered".into(), ToString::to_string);
                live.crds.unread = Some(why);
                return Ok(());
            }
            None => return Ok(()),
            Some(Err(helm::Error::Refused(why))) => {
                live.forecast = Forecast::Refused(why.clone());
                return Ok(());
            }
            Some(Err(helm::Error::Interrupted(why))) => {
                live.forecast = Forecast::Unavailable {
                    why: why.clone(),
                    failures: cache.renders.failures,
                };
                return Ok(());
            }
        };
        live.crds = self.compare_crds(live, render, &mut cache.crds).await?;
        let Some(contents) = render.contents.as_ref().filter(|_| !wants_crds) else {
            return Ok(());
        };
        live.redactor.allow(&contents.vocabulary);
        let latest = live.release.as_ref();
        live.takeover = self.server.takeover(name, latest, contents).await?;
        let mut effects = self
            .server
            .effects_of_install(name, latest, contents, &live.takeover)
            .await?;
        // A CRD that moves to `crds/` is marked to be kept before helm runs.
        let kept = || live.crds.objects.iter().filter(|crd| crd.differs());
        effects
            .lost
            .retain(|id| !kept().any(|crd| crd.wanted.id.is(id, false)));
        live.forecast = Forecast::Known(effects);
        Ok(())
    }

    async fn add_rivals(
        &self,
        name: ReleaseName<'_>,
        live: &mut LiveComponent,
    ) -> Result<(), Error> {
        let is_shared = |object: &LiveObject| {
            let id = &object.wanted.id;
            let mut crds = live.crds.objects.iter();
            id.is_namespace() || crds.any(|crd| crd.wanted.id == *id && !crd.differs())
        };
        let managers: BTreeSet<ManagedBy> = live
            .compared()
            .filter(|object| !is_shared(object) && !object.managed_by.is_release(name))
            .map(|object| object.managed_by.clone())
            .collect();
        for manager in managers {
            if self.server.may_be_at_work(&manager).await? {
                live.rivals.insert(manager);
            }
        }
        Ok(())
    }

    /// None unless helm is to install Git's release or to show its CRDs, and can.
    fn render_request<'a>(
        &'a self,
        live: &'a LiveComponent,
        wants_crds: bool,
    ) -> Option<Request<'a>> {
        let Self {
            server, cluster, ..
        } = *self;
        let component = self
            .component
            .filter(|component| Some(&*component.namespace) == self.namespace())?;
        let release = component.release.as_ref()?;
        let installed = live.release.as_ref().filter(|latest| latest.is_installed());
        let purpose = match installed {
            _ if !helm::is_installed() => return None,
            _ if wants_crds => Purpose::Crds,
            Some(latest) if latest.is_pending() || release.is_met_by(latest, &cluster.site) => {
                return None;
            }
            Some(_) => Purpose::Upgrade,
            None => Purpose::Install,
        };
        let origin = &release.chart.origin;
        let access = origin.access().cloned().unwrap_or_default();
        let stale_renders = self
            .mark
            .and_then(|mark| mark.operation.as_ref())
            .map_or(0, |operation| operation.stale_renders);
        let release_state = format!(
            "{:?} {stale_renders}",
            installed.map(|latest| latest.revision)
        );
        let crds = component.crds.to_string();
        let login = access
            .login
            .iter()
            .flat_map(|(user, password)| [user.expose_secret(), password.expose_secret()]);
        let parts = [
            &release.inputs,
            &component.namespace,
            &crds,
            origin.address().unwrap_or_default(),
        ];
        let inputs = cluster
            .bundle
            .salted_digest(parts.into_iter().chain(login).chain(access.ca.as_deref()));

        let settled: Vec<_> = self
            .marks
            .values()
            .flatten()
            .map(|mark| &mark.settled)
            .collect();
        let is_in_place = |object: &LiveObject| {
            matches!(object.diff, DiffResult::Equal) && object.unhealthy_reason.is_none()
        };
        let early: Vec<_> = live.early.iter().map(is_in_place).collect();
        let cluster_state = format!(
            "{} {settled:?} {early:?} {}",
            component.target,
            live.prunables.len()
        );
        let redactor = &live.redactor;
        Some(Request {
            server,
            cluster,
            component,
            release,
            purpose,
            redactor,
            inputs,
            release_state,
            cluster_state,
        })
    }
}
