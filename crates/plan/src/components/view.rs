//! One component: what Git says of it, its mark, and what was seen.

use std::time::Duration;

use crate::view::ClusterView;
use kedge_model::{
    Component, ComponentAction, ComponentMark, ComponentStep, DiffResult, Ignore, InventoryEntry,
    KubernetesState, LiveComponent, LiveObject, LiveRelease, Object, ObjectId, Step,
};

/// For the hooks of a release that is no longer in Git.
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(600);

pub struct ComponentView<'a> {
    pub cluster_view: &'a ClusterView<'a>,
    pub kubernetes: &'a KubernetesState,
    pub name: &'a str,
    pub component: Option<&'a Component>,
    pub mark: Option<&'a ComponentMark>,
    pub live: &'a LiveComponent,
}

impl<'a> ComponentView<'a> {
    pub fn new(
        cluster_view: &'a ClusterView<'a>,
        kubernetes: &'a KubernetesState,
        name: &'a str,
        live: &'a LiveComponent,
    ) -> Self {
        let mark = kubernetes
            .marks
            .get(name)
            .and_then(|mark| mark.as_ref().ok());
        Self {
            cluster_view,
            kubernetes,
            name,
            component: cluster_view.cluster.component(name),
            mark,
            live,
        }
    }

    pub fn object(&self) -> Object {
        Object::Component(self.name.to_owned())
    }

    pub fn release(&self) -> Option<&'a LiveRelease> {
        self.live
            .release
            .as_ref()
            .filter(|release| release.is_installed())
    }

    pub fn revision(&self) -> Option<u32> {
        self.live.release.as_ref().map(|release| release.revision)
    }

    pub fn is_marked(&self, release: &LiveRelease) -> bool {
        release.is_of(&self.cluster_view.cluster.site)
    }

    pub fn plain(&self) -> impl Iterator<Item = &'a LiveObject> + Clone + use<'a> {
        self.live.early.iter().chain(&self.live.late)
    }

    pub fn objects(&self) -> impl Iterator<Item = &'a LiveObject> + use<'a> {
        self.plain()
            .chain(&self.live.crds.objects)
            .chain(self.awaited())
    }

    /// The release's objects that have to exist. A Job may delete itself when it is done.
    pub fn watched(&self) -> impl Iterator<Item = &'a LiveObject> + Clone + use<'a> {
        let rules = self
            .component
            .map_or(&[][..], |component| &component.ignore);
        self.live
            .released
            .iter()
            .filter(move |object| !is_ignored(object, rules) && !has_expired(object))
    }

    /// The release's objects that have to be ready. One that is ignored need not exist.
    pub fn awaited(&self) -> impl Iterator<Item = &'a LiveObject> + use<'a> {
        self.watched().chain(
            self.live
                .released
                .iter()
                .filter(|object| object.unhealthy_reason.is_some()),
        )
    }

    /// Whether a plain object is to be applied. One that is ignored whole is still made.
    pub fn is_due(&self, object: &LiveObject) -> bool {
        match object.diff {
            DiffResult::Equal | DiffResult::Unknown(_) => false,
            DiffResult::Missing => !(has_expired(object) && self.was_applied(object)),
            _ => !self
                .component
                .is_some_and(|component| is_ignored(object, &component.ignore)),
        }
    }

    /// Git has changed it, whereas one that is due and was applied has drifted.
    pub fn is_changed(&self, object: &LiveObject) -> bool {
        self.is_due(object) && !self.was_applied(object)
    }

    pub fn was_applied(&self, object: &LiveObject) -> bool {
        self.mark
            .is_some_and(|mark| !mark.let_go && mark.applied.contains(&self.digest(object)))
    }

    /// Of a plain object as Git declares it, ignored fields and all.
    pub fn digest(&self, object: &LiveObject) -> String {
        let declared = self.component.and_then(|it| {
            it.manifests()
                .find(|manifest| manifest.id == object.wanted.id)
        });
        let body = declared
            .map(|manifest| manifest.body.to_string())
            .unwrap_or_default();
        self.cluster_view
            .cluster
            .bundle
            .salted_digest([&*object.wanted.id.namespace, &body])
    }

    /// Why the first of these that is not ready is not.
    pub fn unhealthy_reason<'b>(
        &self,
        mut objects: impl Iterator<Item = &'b LiveObject>,
    ) -> Option<String> {
        let redactor = &self.live.redactor;
        objects.find_map(|object| {
            let is_plain = || {
                self.plain()
                    .any(|plain| plain.wanted.id == object.wanted.id && !plain.wanted.is_secret)
            };
            let what = match (&object.diff, &object.unhealthy_reason) {
                (DiffResult::Missing, _) if !has_expired(object) => "is missing",
                (DiffResult::Unknown(_), _) => "cannot be read",
                // A count of pods is a value too.
                (_, Some(_)) if redactor.has_secrets() && !is_plain() => "is not ready",
                (_, unhealthy_reason) => unhealthy_reason.as_deref()?,
            };
            Some(format!("{} {what}", redactor.object(&object.wanted.id)))
        })
    }

    /// A step of this process is running, so whatever was seen may be half done.
    pub fn is_busy(&self) -> bool {
        let object = self.object();
        self.cluster_view
            .context
            .progress
            .iter()
            .any(|(key, progress)| key.0 == object && progress.under_way)
    }

    /// How to see an error whose text was withheld.
    pub fn whole_error(&self) -> Option<String> {
        let Self { name, live, .. } = self;
        let how = match self.component?.release {
            Some(_) => format!(
                "run `helm -n {} upgrade --install --dry-run=server {name} CHART` with the values, which `kedge secret \
                show FILE` decrypts; `helm history` has the error of a failed revision",
                self.namespace()
            ),
            None => "give the object to `kubectl apply --server-side --dry-run=server`".into(),
        };
        live.redactor
            .has_secrets()
            .then(|| format!("to see the whole error, {how}"))
    }

    /// Where its release is, or is to be.
    pub fn namespace(&self) -> &'a str {
        let marked = self
            .mark
            .filter(|mark| mark.has_release || self.component.is_none())
            .map(|mark| &mark.namespace);
        marked
            .or(self.component.map(|component| &component.namespace))
            .map_or("", String::as_str)
    }

    /// What the mark says of a plain object.
    pub fn kept(&self, id: &ObjectId) -> Option<&'a InventoryEntry> {
        self.mark?.objects.iter().find(|kept| kept.id.is(id, true))
    }

    pub fn step(&self, mark: Option<ComponentMark>, action: ComponentAction) -> Step {
        self.component_step(mark, action).into()
    }

    pub fn component_step(
        &self,
        mark: Option<ComponentMark>,
        action: ComponentAction,
    ) -> ComponentStep {
        ComponentStep {
            server: self.kubernetes.server,
            name: self.name.to_owned(),
            namespace: self.namespace().to_owned(),
            revision: self.revision(),
            timeout: self
                .component
                .map_or(REMOVAL_TIMEOUT, |component| component.timeout),
            mark: mark.filter(|mark| self.mark != Some(mark)),
            named: self.effects_of(&action),
            action,
            mark_after: None,
            if_stale: None,
            redactor: self.live.redactor.clone(),
        }
    }
}

fn is_ignored(object: &LiveObject, rules: &[Ignore]) -> bool {
    rules
        .iter()
        .any(|rule| rule.fields.is_empty() && rule.covers(&object.wanted.id))
}

pub fn has_expired(object: &LiveObject) -> bool {
    matches!(object.diff, DiffResult::Missing)
        && object.wanted.body["spec"]["ttlSecondsAfterFinished"].is_number()
}
