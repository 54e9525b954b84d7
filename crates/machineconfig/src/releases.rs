//! The Talos releases that kedge knows, and what each one changed. Code that depends on a release
//! asks a [`Feature`].
//!
//! To add a release:
//!
//! 1. Add its row to `RELEASES`, with the Kubernetes range from Talos's support matrix. Add its
//!    `DefaultEtcdVersion` to `etcd_of`. Once it is released, raise `NEWEST_KNOWN`, and give it a
//!    judge: copy `tests/judge/go.mod` to `older/`, require the new library, and extend `MINORS`.
//!    `.ci/interop judge` then lists most of the rest.
//! 2. For each change that kedge must follow, add a [`Feature`], list it in that row, and check it
//!    with `is_in`.
//! 3. In `schema/*.txt`, add new kinds and fields with `since=`, and put `until=` on those that
//!    were removed.
//! 4. In `templates/multi.yaml`, add what the new contract generates, under `when: {since: "1.N"}`.
//! 5. In `kubernetes-removals.txt`, add what each new Kubernetes minor removed.
//! 6. In `effect.rs`, add fields that are read only at boot or can cut a node off. Add rules for
//!    single values to `validate/values.rs`.
//! 7. Extend `CONTRACTS` in `tests/suite/support/configs.rs`. The snapshots of older contracts must
//!    not change, or a new kedge would rewrite running nodes.
//! 8. Teach `crates/sim/src/talos` the same changes, starting with `VERSIONS` in `manifests.rs`.
//!    The simulator does not read this table, so that it can catch a mistake here.
//! 9. Search the repository for the last release's number and the new one's. That finds the
//!    defaults of `kedge init`, the manual, and the tests that used the new number as an unknown
//!    release.

use std::ops::RangeInclusive;

use kedge_base::Minor;

/// Something that Talos does from one release on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Feature {
    /// Links, resolvers and the VIP have config documents of their own, such as `Layer2VIPConfig`.
    NetworkDocuments,
    /// Generated configs boot with the image's own kernel arguments (`grubUseUKICmdline`).
    UkiCmdline,
    /// A patch can set an optional field to its zero value. kedge follows no talosctl older than
    /// this.
    ZeroValuePatches,
    /// A volume's `maxSize` may be a percentage.
    RelativeSizes,
    /// A size may be negative, to leave that much free.
    NegativeSizes,
    /// An upgrade is an install through `LifecycleService` and then a reboot, in place of one
    /// `Upgrade` call.
    LifecycleService,
    /// Talos lists the bootstrap manifests that it applied in an inventory ConfigMap.
    ManifestInventory,
    /// A value in `extraArgs` may be a list.
    ArgumentLists,
    /// In a patch, an empty value in `extraArgs` overwrites an earlier one.
    EmptyArgumentsOverwrite,
    /// `forwardKubeDNSToHost` is refused unless the host DNS is enabled.
    HostDnsValidation,
    /// Most settings, including Kubernetes's, Flannel's and the installer's, have a config document
    /// of their own.
    MultiDocumentConfig,
    /// A patch may hold the same document more than once.
    RepeatedPatchDocuments,
    /// Talos applies any config without a reboot, and no longer says which changes need one.
    ApplyWithoutReboot,
    /// `ETCD`, `CRI`, `KUBELET` and `LOG` may be partitions of their own. An older node refuses
    /// these labels.
    SeparateSystemVolumes,
    /// The Secure Boot disk image enrols its own keys, as the ISO does.
    DiskImageEnrolsKeys,
}

struct Release {
    talos: Minor,
    kubernetes: RangeInclusive<Minor>,
    introduced: &'static [Feature],
}

/// Oldest first, with no gaps.
const RELEASES: &[Release] = &[
    Release {
        talos: Minor::v1(9),
        kubernetes: Minor::v1(27)..=Minor::v1(32),
        introduced: &[],
    },
    Release {
        talos: Minor::v1(10),
        kubernetes: Minor::v1(28)..=Minor::v1(33),
        introduced: &[],
    },
    Release {
        talos: Minor::v1(11),
        kubernetes: Minor::v1(29)..=Minor::v1(34),
        introduced: &[],
    },
    Release {
        talos: Minor::v1(12),
        kubernetes: Minor::v1(30)..=Minor::v1(35),
        introduced: &[
            Feature::NetworkDocuments,
            Feature::UkiCmdline,
            Feature::ZeroValuePatches,
            Feature::RelativeSizes,
        ],
    },
    Release {
        talos: Minor::v1(13),
        kubernetes: Minor::v1(31)..=Minor::v1(36),
        introduced: &[
            Feature::LifecycleService,
            Feature::ManifestInventory,
            Feature::ArgumentLists,
            Feature::EmptyArgumentsOverwrite,
            Feature::HostDnsValidation,
            Feature::NegativeSizes,
        ],
    },
    Release {
        talos: Minor::v1(14),
        kubernetes: Minor::v1(32)..=Minor::v1(37),
        introduced: &[
            Feature::MultiDocumentConfig,
            Feature::RepeatedPatchDocuments,
            Feature::ApplyWithoutReboot,
            Feature::SeparateSystemVolumes,
            Feature::DiskImageEnrolsKeys,
        ],
    },
    Release {
        talos: Minor::v1(15),
        kubernetes: Minor::v1(33)..=Minor::v1(38),
        introduced: &[],
    },
];

pub const OLDEST_KNOWN: Minor = RELEASES[0].talos;
/// The newest whose released library kedge is checked against. Of a later row, only the source of a
/// pre-release was read. It has no contract, which could never be corrected; its unknown keys are
/// left to the node; and an upgrade to it waits for approval.
pub const NEWEST_KNOWN: Minor = Minor::v1(14);
/// The last that the tables say anything about.
pub const NEWEST_LISTED: Minor = RELEASES[RELEASES.len() - 1].talos;

impl Feature {
    /// The release that introduced it.
    pub fn since(self) -> Minor {
        let release = RELEASES
            .iter()
            .find(|release| release.introduced.contains(&self));
        release.expect("every feature is listed in RELEASES").talos
    }

    /// Whether this release or contract has it. Releases newer than kedge knows have every feature.
    pub fn is_in(self, minor: Minor) -> bool {
        minor >= self.since()
    }
}

/// Every known release, oldest first.
pub fn known() -> impl DoubleEndedIterator<Item = Minor> {
    let listed = RELEASES.iter().map(|release| release.talos);
    listed.filter(|talos| *talos <= NEWEST_KNOWN)
}

/// `None` for a Talos release that kedge does not know.
pub fn kubernetes_range(talos: Minor) -> Option<RangeInclusive<Minor>> {
    let release = RELEASES.iter().find(|release| release.talos == talos)?;
    Some(release.kubernetes.clone())
}

/// `None` for a Talos release that kedge does not know.
pub fn supports(talos: Minor, kubernetes: Minor) -> Option<bool> {
    kubernetes_range(talos).map(|range| range.contains(&kubernetes))
}

/// The etcd that a Talos release runs, unless its config names an image.
pub fn etcd_of(talos: Minor) -> Minor {
    let minor = match talos.minor {
        ..=10 => 5,
        11..=13 => 6,
        14.. => 7,
    };
    Minor { major: 3, minor }
}
