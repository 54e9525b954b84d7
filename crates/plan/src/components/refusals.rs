//! What is known to go wrong half way, and so is refused before the first write.

use super::operation::ComponentRollout;
use kedge_base::problem::Problem;
use kedge_model::{DiffResult, LiveObject, Manifest, ObjectId, list_causes};

impl ComponentRollout<'_> {
    pub fn refused_in_advance(&self) -> Option<Problem> {
        self.declared_twice().or_else(|| self.unchangeable())
    }

    /// Two owners would undo each other for ever.
    fn declared_twice(&self) -> Option<Problem> {
        let view = self.view;
        for object in &view.live.takeover.objects {
            let id = &object.wanted.id;
            let is_it = |manifest: &Manifest| manifest.id.is(id, object.is_namespaced);
            for other in &view.cluster_view.cluster.components {
                let live = view.cluster_view.observed.components.get(&other.name);
                let released = live
                    .iter()
                    .flat_map(|live| live.iter().flat_map(|it| &it.released));
                let mut released = released.filter(|_| other.name != view.name);
                let is_plain = !id.is_namespace() && other.manifests().any(is_it);
                if is_plain || released.any(|object| is_it(&object.wanted)) {
                    let problem = Problem::new(format!(
                        "the chart has {}, which the component {} declares already",
                        view.place(id),
                        other.name
                    ));
                    return Some(problem.hint("take it out of one of the two"));
                }
            }
        }
        None
    }

    fn unchangeable(&self) -> Option<Problem> {
        let view = self.view;
        let taken = self.taken_over();
        let plain = view.plain().filter(|it| taken.contains(&&it.wanted.id));
        let objects = view.changed_crds().into_iter();
        let objects = objects.chain(&view.live.takeover.objects).chain(plain);
        let cause = |object: &LiveObject| {
            let id = &object.wanted.id;
            let DiffResult::Refused(why) = &object.diff else {
                return None;
            };
            (!self.changes_schema_of(id)).then(|| {
                let why = view.live.redactor.error(why);
                format!("{} cannot be changed in place: {why}", view.place(id))
            })
        };
        let causes: Vec<_> = objects.filter_map(cause).collect();
        (!causes.is_empty()).then(|| {
            let hint = "kedge deletes nothing to make it anew: have Git give that field the value \
                that it has now, or change the object yourself";
            Problem::new(list_causes(causes)).hint(hint)
        })
    }

    /// The object may be refused only for a field that its CRD is about to get.
    fn changes_schema_of(&self, id: &ObjectId) -> bool {
        self.view.live.compared().any(|crd| {
            let spec = &crd.wanted.body["spec"];
            crd.wanted.id.is_crd()
                && crd.differs()
                && spec["group"] == id.group()
                && spec["names"]["kind"] == id.kind
        })
    }
}
