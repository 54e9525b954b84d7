//! A component's differences as they may be shown.

mod schema;

use schema::SchemaDiff;
use serde_json::Value;

use super::rivals::rendered_by_talos;
use super::view::ComponentView;
use kedge_model::{
    Component, DiffResult, Field, FieldPath, LiveObject, ManagedBy, Manifest, Mismatch, ObjectId,
    REDACTED, Redactor, Release,
};

const MOST_VALUES: usize = 50;
/// Of one object, unless it is being taken over: then consent is asked for each.
const MOST_FIELDS: usize = 10;

/// For a component that does not exist yet.
pub fn first(component: &Component) -> Vec<Field> {
    let chart = component.release.iter().map(|release| {
        Field::added(
            "chart",
            format!("{} {}", release.chart.name, release.version),
        )
    });
    let objects = component
        .manifests()
        .filter(|manifest| !manifest.id.is_namespace());
    let objects = objects.map(|manifest| Field::added(manifest.id.to_string(), "present"));
    let namespace = component
        .needs_namespace
        .then(|| Field::added("namespace", &component.namespace));
    chart.chain(namespace).chain(objects).collect()
}

pub(super) fn due(
    view: &ComponentView,
    component: &Component,
    release: Option<&Release>,
) -> Vec<Field> {
    let mut fields = Vec::new();
    match (release, view.release()) {
        (Some(wanted), Some(live)) => {
            fields.extend(
                (!view.is_marked(live))
                    .then(|| Field::added("mark", &view.cluster_view.cluster.site)),
            );
            fields.extend(
                (!live.is_deployed()).then(|| Field::new("status", Some(&live.status), "deployed")),
            );
            let content = live.mark.as_ref().and_then(|mark| mark.content.as_deref());
            fields.extend(chart((&live.chart, &live.version, content), wanted));
            // Without a mark, nothing tells which of the live values are secret.
            // Text that was set by hand may be anyone's password.
            let may_show = |path: &FieldPath, value: &Value| {
                view.is_marked(live)
                    && (live.own_mark().is_some() || value.is_boolean() || value.is_number())
                    && view
                        .mark
                        .is_some_and(|mark| !mark.hidden.iter().any(|it| it.overlaps(path)))
            };
            fields.extend(values(&live.values, wanted, may_show));
        }
        (Some(wanted), None) => {
            fields.push(Field::added(
                "chart",
                format!("{} {}", wanted.chart.name, wanted.version),
            ));
            fields.push(Field::added("namespace", &component.namespace));
        }
        (None, _) => {}
    }
    let is_told = |live: &LiveObject| {
        release.is_some()
            && live.wanted.id.is_namespace()
            && matches!(live.diff, DiffResult::Missing)
    };
    fields.extend(
        view.plain()
            .filter(|live| view.is_changed(live) && !is_told(live))
            .flat_map(|live| plain(view, live)),
    );
    fields.extend(view.changed_crds().into_iter().flat_map(crd));
    for live in &view.live.takeover.objects {
        fields.extend(adopted(view, live));
    }
    if view.live.takeover.skips_hooks {
        fields.push(Field::new(
            "chart's hooks",
            Some("applied already"),
            "not run again",
        ));
    }
    if fields.is_empty() && view.crd_record_is_outdated() {
        fields.push(Field::new(
            "record of its CRDs",
            Some("outdated"),
            "renewed",
        ));
    }
    if fields.is_empty() && view.mark.is_none_or(|mark| mark.operation.is_none()) {
        fields.push(Field::new(
            "mark",
            view.mark.and_then(|mark| mark.settled.as_ref()),
            &component.target,
        ));
    }
    fields
}

/// From a chart's name, its version and the digest of its files.
pub fn chart((name, version, content): (&str, &str, Option<&str>), wanted: &Release) -> Vec<Field> {
    let fields = [
        (name != wanted.chart.name).then(|| Field::new("chart", Some(name), &wanted.chart.name)),
        (!wanted.version.is(version))
            .then(|| Field::new("version", Some(version), &wanted.version)),
        (content != wanted.chart.content()).then(|| Field {
            name: "chart's files".into(),
            old: content.map(String::from),
            new: wanted.chart.content().map(String::from),
        }),
    ];
    fields.into_iter().flatten().collect()
}

pub fn values(
    live: &Value,
    wanted: &Release,
    may_show_live: impl Fn(&FieldPath, &Value) -> bool,
) -> Vec<Field> {
    let field = |Mismatch {
                     path,
                     live,
                     wanted: new,
                 }: &Mismatch| {
        let is_plain = !wanted.hidden.iter().any(|hidden| hidden.overlaps(path));
        Field {
            name: format!("values.{path}"),
            old: live
                .as_ref()
                .map(|value| shown(value, is_plain && may_show_live(path, value))),
            new: new.as_ref().map(|value| shown(value, is_plain)),
        }
    };
    capped(
        "values",
        Mismatch::between(live, &wanted.values)
            .iter()
            .map(field)
            .collect(),
        MOST_VALUES,
    )
}

/// The live side may hold what Git had in an encrypted file before.
pub(super) fn plain(view: &ComponentView, live: &LiveObject) -> Vec<Field> {
    let Manifest { id, is_secret, .. } = &live.wanted;
    let was_plain = match view.kept(id).map(|kept| kept.secret) {
        Some(Some(was_secret)) => !was_secret,
        Some(None) => view.was_applied(live),
        None => !view.live.redactor.has_secrets() && (live.is_foreign || id.is_namespace()),
    };
    let sides = Sides {
        live: was_plain && !is_secret && !is_from_talos(view, live),
        wanted: !is_secret,
    };
    if live.is_foreign && !id.is_namespace() {
        return taken_over(live, &Redactor::default(), sides);
    }
    object(live, &Redactor::default(), sides, MOST_FIELDS)
}

/// Nothing is filled in under `crds/`, so no secret is there.
pub(super) fn crd(live: &LiveObject) -> Vec<Field> {
    let sides = Sides {
        live: true,
        wanted: true,
    };
    object(live, &Redactor::default(), sides, MOST_FIELDS)
}

/// One of the chart's objects that is there already. Talos may have had it from an encrypted patch,
/// which no longer shows once it has been handed over.
fn adopted(view: &ComponentView, live: &LiveObject) -> Vec<Field> {
    let redactor = &view.live.redactor;
    let may_show = !redactor.has_secrets() && !live.wanted.is_secret;
    let may_be_encrypted = is_from_talos(view, live)
        || matches!(
            live.managed_by,
            ManagedBy::Release { .. } | ManagedBy::Component(_)
        );
    let sides = Sides {
        live: may_show && !may_be_encrypted,
        wanted: may_show,
    };
    taken_over(live, redactor, sides)
}

/// Another tool may have put its own marks on it since.
fn is_from_talos(view: &ComponentView, live: &LiveObject) -> bool {
    live.managed_by == ManagedBy::Talos
        || (live.is_foreign && rendered_by_talos(view).any(|key| key.is(&live.wanted.id)))
}

fn taken_over(live: &LiveObject, redactor: &Redactor, sides: Sides) -> Vec<Field> {
    let name = redactor.object(&live.wanted.id);
    let leftover = |path| {
        let name = format!("{name} {}", redactor.path(path));
        Field::new(name, Some("not in Git"), "left as it is")
    };
    let mut fields = object(live, redactor, sides, usize::MAX);
    let leftovers = live.leftovers.iter().map(leftover).collect();
    fields.extend(capped(
        &format!("{name} not in Git"),
        leftovers,
        MOST_FIELDS,
    ));
    fields
}

/// A chart can put a secret anywhere and in any form, and a revision that someone else made has
/// values of their own.
pub(super) fn released(view: &ComponentView, live: &LiveObject) -> Vec<Field> {
    let redactor = &view.live.redactor;
    let wanted = view
        .component
        .and_then(|component| component.release.as_ref());
    let is_known = view.release().is_some_and(|release| {
        release.own_mark().is_some()
            || wanted.is_some_and(|it| it.is_met_by(release, &view.cluster_view.cluster.site))
    });
    let may_show = is_known && !redactor.has_secrets() && !live.wanted.is_secret;
    object(
        live,
        redactor,
        Sides {
            live: may_show,
            wanted: may_show,
        },
        MOST_FIELDS,
    )
}

/// Whose values may be shown.
#[derive(Clone, Copy)]
struct Sides {
    live: bool,
    wanted: bool,
}

fn object(live: &LiveObject, redactor: &Redactor, sides: Sides, most: usize) -> Vec<Field> {
    let name = redactor.object(&live.wanted.id);
    match &live.diff {
        DiffResult::Equal | DiffResult::Unknown(_) => Vec::new(),
        DiffResult::Missing => vec![Field::added(name, "present")],
        DiffResult::Refused(_) => vec![Field::new(name, Some("different"), "as in Git")],
        DiffResult::Differs(mismatches) => {
            by_path(&live.wanted.id, mismatches, redactor, sides, most)
        }
    }
}

pub fn differences(id: &ObjectId, mismatches: &[Mismatch], is_secret: bool) -> Vec<Field> {
    by_path(
        id,
        mismatches,
        &Redactor::default(),
        Sides {
            live: !is_secret,
            wanted: !is_secret,
        },
        MOST_FIELDS,
    )
}

fn by_path(
    id: &ObjectId,
    mismatches: &[Mismatch],
    redactor: &Redactor,
    sides: Sides,
    most: usize,
) -> Vec<Field> {
    let name = redactor.object(id);
    let field = |Mismatch { path, live, wanted }: &Mismatch| Field {
        name: format!("{name} {}", redactor.path(path)),
        old: live.as_ref().map(|value| shown(value, sides.live)),
        new: wanted.as_ref().map(|value| shown(value, sides.wanted)),
    };
    if !id.is_crd() {
        return capped(&name, mismatches.iter().map(field).collect(), most);
    }
    let schema = SchemaDiff::of(mismatches);
    let mut fields = schema.fields(&name, |path| match &path.0[..] {
        [] => "the top".into(),
        _ => redactor.path(path).to_string(),
    });
    fields.extend(capped(
        &name,
        schema.others.iter().map(field).collect(),
        most,
    ));
    fields
}

fn shown(value: &Value, may_show: bool) -> String {
    match value {
        _ if !may_show => REDACTED.into(),
        Value::String(text) if !text.is_empty() => text.clone(),
        other => other.to_string(),
    }
}

fn capped(name: &str, mut fields: Vec<Field>, most: usize) -> Vec<Field> {
    let more = fields.len().saturating_sub(most);
    fields.truncate(most);
    fields.extend((more > 0).then(|| Field::added(format!("{name} …"), format!("{more} more"))));
    fields
}
