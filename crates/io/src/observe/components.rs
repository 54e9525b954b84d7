//! Each component's release and objects. What has not changed since the last pass is not decoded or
//! compared again.

mod crds;
mod effects;
mod renders;

use std::collections::{BTreeMap, BTreeSet};

use futures::StreamExt;
use renders::Renders;

use crate::clients::kubernetes::{Error, Manager, Revision, Server};
use kedge_base::problem::Problem;
use kedge_model::{
    Cluster, Component, ComponentMark, DiffResult, Ignore, InventoryEntry, LiveComponent,
    LiveObject, LiveRelease, Manifest, ObjectId, Prunable, Redactor,
};

const OBJECTS_AT_ONCE: usize = 8;
const READS: usize = 3;

/// An object, if it exists, and the resource version that was compared.
type Comparison = Result<Option<(LiveObject, String)>, Error>;

/// The objects that were equal to these manifests, at these resource versions.
type Equal = BTreeMap<ObjectId, (Manifest, String, LiveObject)>;

#[derive(Default)]
pub struct Cache {
    release: (Vec<Revision>, Option<LiveRelease>),
    ignore: Vec<Ignore>,
    equal: Equal,
    renders: Renders,
    crds: crds::Cache,
}

pub async fn read(
    server: &Server,
    cluster: &Cluster,
    marks: &BTreeMap<String, Result<ComponentMark, Problem>>,
    caches: &mut BTreeMap<String, Cache>,
) -> BTreeMap<String, Result<LiveComponent, Problem>> {
    let declared = cluster.components.iter().map(|component| &component.name);
    let names = BTreeSet::from_iter(declared.chain(marks.keys()));
    caches.retain(|name, _| names.contains(name));
    let mut seen = BTreeMap::new();
    for name in names {
        let component = cluster.component(name);
        let cache = caches.entry(name.clone()).or_default();
        let live = match marks.get(name).map(Result::as_ref).transpose() {
            Err(problem) => Err(problem.clone()),
            Ok(Some(mark)) if mark.is_let_go(component) => Ok(LiveComponent::default()),
            Ok(mark) => {
                let live = Reader {
                    server,
                    cluster,
                    marks,
                    name,
                    component,
                    mark,
                }
                .read(cache)
                .await;
                let redactor = || Redactor::new(name, component, mark, cache.release.1.as_ref());
                live.map_err(|error| Problem::new(redactor().error(&Problem::from(error).message)))
            }
        };
        seen.insert(name.clone(), live);
    }
    seen
}

struct Reader<'a> {
    server: &'a Server,
    cluster: &'a Cluster,
    marks: &'a BTreeMap<String, Result<ComponentMark, Problem>>,
    name: &'a str,
    component: Option<&'a Component>,
    mark: Option<&'a ComponentMark>,
}

impl Reader<'_> {
    async fn read(&self, cache: &mut Cache) -> Result<LiveComponent, Error> {
        for _ in 0..READS {
            let mut live = self.read_once(cache).await?;
            // Objects that a helm has written since the release was read are no drift.
            let is_equal = live
                .released
                .iter()
                .all(|object| matches!(object.diff, DiffResult::Equal));
            if is_equal || self.revisions().await? == cache.release.0 {
                self.add_effects(&mut live, cache).await?;
                return Ok(live);
            }
        }
        Err(Error::Unexpected(
            "the release changes faster than it can be read".into(),
        ))
    }

    /// Of the release, if there is or was to be one.
    fn namespace(&self) -> Option<&str> {
        let marked = self
            .mark
            .filter(|mark| mark.has_release)
            .map(|mark| &*mark.namespace);
        marked.or(self
            .component
            .filter(|it| it.release.is_some())
            .map(|it| &*it.namespace))
    }

    async fn revisions(&self) -> Result<Vec<Revision>, Error> {
        let Some(namespace) = self.namespace() else {
            return Ok(Vec::new());
        };
        self.server.revisions(namespace, self.name).await
    }

    async fn read_once(&self, cache: &mut Cache) -> Result<LiveComponent, Error> {
        let listed = self.revisions().await?;
        if listed != cache.release.0 {
            let release = self
                .server
                .release(self.namespace().unwrap_or_default(), self.name, &listed)
                .await?;
            cache.release = (listed, release);
        }
        let release = cache.release.1.clone();
        let mut live = LiveComponent {
            release,
            prunables: self.prunables().await?,
            ..LiveComponent::default()
        };
        let Some(component) = self.component else {
            return Ok(live);
        };
        if cache.ignore != component.ignore {
            cache.ignore = component.ignore.clone();
            cache.equal = BTreeMap::new();
            cache.crds = crds::Cache::default();
        }
        let earlier = &cache.equal;
        let mut equal = Equal::new();
        let deployed = live
            .release
            .iter()
            .filter(|release| release.is_deployed() && component.release.is_some());
        let released = deployed
            .flat_map(|release| release.contents.manifests.clone())
            .collect::<Vec<_>>();
        let own = Manager::Component(self.name);
        live.released = self
            .compare_all(&released, Manager::Helm, earlier, &mut equal)
            .await;
        live.early = self
            .compare_all(&component.early, own, earlier, &mut equal)
            .await;
        live.late = self
            .compare_all(&component.late, own, earlier, &mut equal)
            .await;
        cache.equal = equal;
        if !self.needs_namespace(component).await? {
            live.early.retain(|object| {
                !(object.wanted.id.is_namespace() && object.wanted.id.name == component.namespace)
            });
        }
        Ok(live)
    }

    /// Only the cluster knows which kinds have a namespace.
    async fn needs_namespace(&self, component: &Component) -> Result<bool, Error> {
        if component.needs_namespace {
            return Ok(true);
        }
        for Manifest { id, .. } in component.manifests() {
            if id.namespace == component.namespace && self.server.is_namespaced(id).await? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    async fn compare_all(
        &self,
        manifests: &[Manifest],
        manager: Manager<'_>,
        earlier: &Equal,
        equal: &mut Equal,
    ) -> Vec<LiveObject> {
        let ignore = self.component.map_or(&[][..], |it| &it.ignore);
        let comparisons: Vec<_> = manifests
            .iter()
            .map(|manifest| self.compare(manifest, manager, ignore, earlier))
            .collect();
        let results: Vec<_> = futures::stream::iter(comparisons)
            .buffered(OBJECTS_AT_ONCE)
            .collect()
            .await;
        let mut objects = Vec::new();
        for (manifest, result) in manifests.iter().zip(results) {
            let object = match result {
                Ok(Some((object, version))) => {
                    if matches!(object.diff, DiffResult::Equal) {
                        equal.insert(
                            manifest.id.clone(),
                            (manifest.clone(), version, object.clone()),
                        );
                    }
                    object
                }
                Ok(None) => LiveObject::new(manifest, DiffResult::Missing),
                Err(error) => LiveObject::new(
                    manifest,
                    DiffResult::Unknown(Problem::from(error).message.into()),
                ),
            };
            objects.push(object);
        }
        objects
    }

    async fn compare(
        &self,
        manifest: &Manifest,
        manager: Manager<'_>,
        ignore: &[Ignore],
        earlier: &Equal,
    ) -> Comparison {
        if let Some((_, version, object)) = earlier
            .get(&manifest.id)
            .filter(|(compared, ..)| compared == manifest)
            && self
                .server
                .metadata(&manifest.id)
                .await?
                .is_some_and(|now| now.resource_version == *version)
        {
            return Ok(Some((object.clone(), version.clone())));
        }
        let rules: Vec<_> = ignore
            .iter()
            .filter(|rule| rule.covers(&manifest.id))
            .collect();
        self.server.compare(manifest, manager, &rules).await
    }

    async fn prunables(&self) -> Result<Vec<Prunable>, Error> {
        let declared = || {
            self.cluster
                .components
                .iter()
                .flat_map(Component::manifests)
        };
        let is_declared = |entry: &InventoryEntry, namespaced| {
            declared().any(|manifest| manifest.id.is(&entry.id, namespaced))
        };
        let mut prunables = Vec::new();
        for entry in self.mark.iter().flat_map(|mark| &mark.objects) {
            if !is_declared(entry, true)
                && let Some(live) = self.server.metadata(&entry.id).await?
                && live.is_ours
                && !is_declared(entry, live.is_namespaced)
            {
                prunables.push(Prunable {
                    entry: entry.clone(),
                    terminating: live.terminating,
                });
            }
        }
        Ok(prunables)
    }
}
