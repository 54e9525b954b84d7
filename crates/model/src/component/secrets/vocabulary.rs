//! Words that stand in plain text in Git, in a chart or in Kubernetes' API, and so give no secret
//! away.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::Private;
use crate::{Component, ComponentMark, FieldPath, ObjectId};

/// A release keeps no templates of its subcharts, and a chart that cannot be rendered gives no
/// words at all.
const KUBERNETES: &str = "accessModes affinity annotations app apps args automountServiceAccountToken batch binaryData \
    capabilities claimName clusterIP command ConfigMap configMapKeyRef configMapRef containerPort containers cpu \
    CronJob DaemonSet data Deployment env envFrom host hostNetwork hostPath hosts http httpGet image imagePullPolicy \
    imagePullSecrets Ingress initContainers io items Job jobTemplate key kubernetes labels limits livenessProbe \
    matchLabels memory metadata mountPath name namespace nodePort nodeSelector path paths PersistentVolume \
    PersistentVolumeClaim Pod port ports priorityClassName protocol readinessProbe readOnly replicas requests \
    resources restartPolicy roleRef rules runAsUser schedule Secret secretKeyRef secretName secretRef \
    securityContext selector Service ServiceAccount serviceAccountName serviceName spec startupProbe StatefulSet \
    storage storageClassName strategy stringData subjects targetPort template tls tolerations type updateStrategy \
    value valueFrom Values verbs volumeClaimTemplates volumeMounts volumes webhooks";
/// Of a position in a list, or of a StatefulSet's pod.
const LONGEST_ORDINAL: usize = 2;
const MOST_ORDINALS: usize = 2;

#[derive(Clone, Default)]
pub struct Vocabulary {
    words: BTreeSet<String>,
    /// The template that each object came from, by its kind and name.
    templates: BTreeMap<(String, String), String>,
}

impl Vocabulary {
    /// What Git and the mark say of a component in plain text.
    pub(super) fn of(
        name: &str,
        component: Option<&Component>,
        mark: Option<&ComponentMark>,
    ) -> Self {
        let mut vocabulary = Self::default();
        vocabulary.add(name);
        if let Some(mark) = mark {
            vocabulary.add(&mark.namespace);
            for entry in &mark.objects {
                vocabulary.add(&entry.id.name);
            }
        }
        let Some(component) = component else {
            return vocabulary;
        };
        vocabulary.add(&component.namespace);
        for manifest in component.manifests() {
            vocabulary.add(&manifest.id.name);
            vocabulary.add_values(&manifest.body, FieldPath::default(), &|_| {
                manifest.is_secret
            });
        }
        if let Some(release) = &component.release {
            vocabulary.add(&release.chart.name);
            let is_hidden =
                |path: &FieldPath| release.hidden.iter().any(|hidden| hidden.overlaps(path));
            vocabulary.add_values(&release.values, FieldPath::default(), &is_hidden);
        }
        vocabulary
    }

    pub fn add(&mut self, public: &str) {
        self.words.extend(words(public).map(str::to_lowercase));
    }

    /// SOPS leaves keys in plain text.
    fn add_values(
        &mut self,
        value: &Value,
        path: FieldPath,
        is_hidden: &dyn Fn(&FieldPath) -> bool,
    ) {
        match value {
            Value::Object(map) => {
                for (key, child) in map {
                    self.add(key);
                    self.add_values(child, path.join(key), is_hidden);
                }
            }
            Value::Array(children) => {
                for (position, child) in children.iter().enumerate() {
                    self.add_values(child, path.join(position), is_hidden);
                }
            }
            Value::String(text) if !is_hidden(&path) => self.add(text),
            _ => {}
        }
    }

    pub fn add_template(&mut self, template: &str, id: &ObjectId) {
        self.add(template);
        self.templates
            .insert((id.kind.clone(), id.name.clone()), template.to_owned());
    }

    pub(super) fn template_of(&self, id: &ObjectId) -> Option<&str> {
        self.templates
            .get(&(id.kind.clone(), id.name.clone()))
            .map(String::as_str)
    }
}

/// Whether a name or a path consists of public words alone.
pub(super) fn spells(vocabularies: &[Private<Vocabulary>], text: &str) -> bool {
    let is_public = |word: &str| {
        let is_ordinal =
            word.len() <= LONGEST_ORDINAL && word.bytes().all(|byte| byte.is_ascii_digit());
        is_ordinal
            || words(KUBERNETES).any(|known| known.eq_ignore_ascii_case(word))
            || vocabularies
                .iter()
                .any(|vocabulary| vocabulary.words.contains(&word.to_lowercase()))
    };
    // A value such as an IP address is all ordinals.
    text.chars()
        .all(|letter| letter.is_alphanumeric() || "-_./:[]".contains(letter))
        && words(text)
            .filter(|word| word.parse::<u32>().is_ok())
            .count()
            <= MOST_ORDINALS
        && words(text).all(is_public)
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|letter: char| !letter.is_alphanumeric())
        .filter(|word| !word.is_empty())
}
