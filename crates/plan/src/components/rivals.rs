//! Other tools that still manage a component's objects, and how to stop each without its deleting
//! them.

use super::view::ComponentView;
use crate::view::ClusterView;
use kedge_base::problem::Problem;
use kedge_model::{
    FindingKind, FluxKind, Forecast, InventoryKey, LiveComponent, ManagedBy, ObjectId, Plan,
    Queued, Wait,
};

pub fn report(view: &ComponentView, plan: &mut Plan) {
    for rival in &view.live.rivals {
        let hint = match rival {
            ManagedBy::ArgoCd { application } => format!(
                "run `argocd app delete {} --cascade=false`, and take it out of whatever would \
                 create it again; without that flag, Argo CD deletes the objects",
                application.replacen('_', "/", 1)
            ),
            ManagedBy::Flux {
                kind: FluxKind::Kustomization,
                namespace,
                name,
            } => format!(
                "run `flux -n {namespace} suspend kustomization {name}`; after the takeover, \
                 take the objects out of its source, and resume it"
            ),
            ManagedBy::Flux {
                kind: FluxKind::HelmRelease,
                namespace,
                name,
            } => format!(
                "run `flux -n {namespace} suspend helmrelease {name}`, and only then take it out \
                 of Flux's source; otherwise Flux uninstalls the release"
            ),
            ManagedBy::Release { namespace, name }
                if view.cluster_view.cluster.component(name).is_none() =>
            {
                format!(
                    "once nothing else needs it, forget it with `kubectl -n {namespace} delete secret \
                     -l owner=helm,name={name}`; `helm uninstall` would delete the objects"
                )
            }
            _ => continue,
        };
        let problem = Problem::new(format!(
            "{rival} may still be at work on its objects, and would undo what kedge does"
        ));
        plan.find(FindingKind::Notice, view.object(), problem.hint(hint));
    }

    let site = &view.cluster_view.cluster.site;
    let is_shared = |key: &InventoryKey| {
        key.kind != "Namespace" && wanted(view.live, site).any(|id| key.is(id))
    };
    if let Some(key) = rendered_by_talos(view).find(is_shared) {
        let problem = Problem::new(format!(
            "Talos's manifests still hold its objects, such as {key}"
        ));
        let hint = "if the machine config in Git still has them, take them out, which deletes nothing \
            that has been taken over; until then `talosctl upgrade-k8s` stops at them";
        plan.find(FindingKind::Notice, view.object(), problem.hint(hint));
    }
}

pub(super) fn rendered_by_talos(view: &ComponentView) -> impl Iterator<Item = InventoryKey> {
    let manifests = view.cluster_view.observed.manifests.known();
    let keys = manifests.into_iter().flat_map(|it| it.digests.keys());
    keys.filter_map(|key| InventoryKey::parse(key))
}

/// Whether an object of Talos's manifests is a component's by now.
pub fn is_held(view: &ClusterView, key: &InventoryKey) -> bool {
    let mut components = view.observed.components.values().flatten();
    components.any(|live| held(live, &view.cluster.site).any(|id| key.is(id)))
}

/// The same, or about to be.
pub fn is_wanted(view: &ClusterView, key: &InventoryKey) -> bool {
    let mut components = view.observed.components.values().flatten();
    components.any(|live| wanted(live, &view.cluster.site).any(|id| key.is(id)))
}

/// One commit may move objects from Talos's manifests to a chart, so none is deleted while it is not
/// known what a chart holds.
pub fn check_charts_are_known(view: &ClusterView) -> Result<(), Wait> {
    let marks = view.kubernetes().map(|kubernetes| &kubernetes.marks);
    for component in &view.cluster.components {
        let mark = marks.and_then(|marks| marks.get(&component.name)?.as_ref().ok());
        let is_known = match (
            view.observed.components.get(&component.name),
            &component.release,
        ) {
            _ if mark.is_some_and(|mark| mark.is_let_go(Some(component))) => true,
            (Some(Ok(_)), None) => true,
            (Some(Ok(live)), Some(release)) => {
                matches!(live.forecast, Forecast::Known(_))
                    || (live.release.iter()).any(|it| release.is_met_by(it, &view.cluster.site))
            }
            _ => false,
        };
        if !is_known {
            return Err(Queued::ChartOf(component.name.clone()).into());
        }
    }
    Ok(())
}

fn held<'a>(live: &'a LiveComponent, site: &'a str) -> impl Iterator<Item = &'a ObjectId> {
    let release = live
        .release
        .iter()
        .filter(move |it| it.is_of(site) && it.is_installed());
    let released = release.flat_map(|release| &release.contents.manifests);
    let plain = (live.early.iter().chain(&live.late))
        .filter(|object| !object.is_foreign && !object.wanted.id.is_namespace());
    released
        .chain(plain.map(|object| &object.wanted))
        .map(|manifest| &manifest.id)
}

fn wanted<'a>(live: &'a LiveComponent, site: &'a str) -> impl Iterator<Item = &'a ObjectId> {
    held(live, site).chain(live.compared().map(|object| &object.wanted.id))
}
