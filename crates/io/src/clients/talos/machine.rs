//! Configuring, upgrading and rebooting a node.

use std::time::Duration;

use secrecy::ExposeSecret;

use super::{Error, Kind, NodeClient, empty_reply, only};

use kedge_machineconfig::{Config, Feature};
use kedge_model::Version;
use kedge_sys::wire::common::{ContainerDriver, ContainerdInstance, ContainerdNamespace, Data};
use kedge_sys::wire::machine::apply_configuration_request::Mode;
use kedge_sys::wire::machine::lifecycle_service_install_progress::Response as Progress;
use kedge_sys::wire::machine::{self as wire};

/// Talos keeps about a megabyte of each log, so one that is shorter than this has lost no line.
const WHOLE_LOG: usize = 768 << 10;

#[derive(Debug, Clone, Copy)]
pub enum Apply {
    /// To a node in maintenance mode.
    First,
    NoReboot,
    /// For the next boot.
    Staged,
    /// Undone after this long, unless it is applied for good.
    Try(Duration),
}

impl NodeClient<'_> {
    pub async fn boot_id(&self) -> Result<String, Error> {
        let request = wire::ReadRequest {
            path: "/proc/sys/kernel/random/boot_id".into(),
        };
        let chunks: Vec<Data> = self
            .call(Kind::Read, "/machine.MachineService/Read", vec![request])
            .await?;
        let bytes: Vec<u8> = chunks.into_iter().flat_map(|chunk| chunk.bytes).collect();
        let id = String::from_utf8_lossy(&bytes).trim().to_owned();
        if id.is_empty() {
            Err(empty_reply("the request for its boot id"))
        } else {
            Ok(id)
        }
    }

    pub async fn version(&self) -> Result<Version, Error> {
        let tag = self.version_info().await?.version.unwrap_or_default().tag;
        tag.parse()
            .map_err(|_| Error::Unexpected(format!("`{tag}` is not a version")))
    }

    /// Such as `nocloud` or `metal`.
    pub async fn platform(&self) -> Result<String, Error> {
        Ok(self.version_info().await?.platform.unwrap_or_default().name)
    }

    async fn version_info(&self) -> Result<wire::Version, Error> {
        let reply: wire::VersionResponse = self
            .unary(Kind::Read, "/machine.MachineService/Version", ())
            .await?;
        only(reply.messages, "Version")
    }

    /// Talos 1.13 and later: whether the last install of this boot ended with this version on disk.
    /// Only the installer's output in machined's log tells. None if the log no longer reaches back
    /// that far.
    pub async fn has_installed(&self, version: &Version) -> Result<Option<bool>, Error> {
        let request = wire::LogsRequest {
            namespace: "system".into(),
            id: "machined".into(),
            follow: false,
            tail_lines: -1,
        };
        let chunks: Vec<Data> = self
            .call(
                Kind::Transfer,
                "/machine.MachineService/Logs",
                vec![request],
            )
            .await?;
        let bytes: Vec<u8> = chunks.into_iter().flat_map(|chunk| chunk.bytes).collect();
        let log = String::from_utf8_lossy(&bytes);
        Ok(
            match log.lines().rfind(|line| line.contains("upgrade progress")) {
                Some(last) => Some(last.contains(&format!("installation of {version} complete"))),
                None => (bytes.len() < WHOLE_LOG).then_some(false),
            },
        )
    }

    /// The reply holds an unredacted diff, so it goes no further.
    pub(crate) async fn apply(
        &self,
        config: &Config,
        how: Apply,
        dry_run: bool,
    ) -> Result<(), Error> {
        let (mode, timeout) = match how {
            Apply::First => (Mode::Auto, None),
            Apply::NoReboot => (Mode::NoReboot, None),
            Apply::Staged => (Mode::Staged, None),
            Apply::Try(timeout) => (Mode::Try, timeout.try_into().ok()),
        };
        let data = config.text().expose_secret().as_bytes().to_vec();
        let request = wire::ApplyConfigurationRequest {
            data,
            mode: mode.into(),
            dry_run,
            try_mode_timeout: timeout,
        };
        let reply = self
            .unary(
                Kind::Write,
                "/machine.MachineService/ApplyConfiguration",
                request,
            )
            .await;
        reply
            .map(|_: wire::ApplyConfigurationResponse| ())
            .map_err(|error| match error {
                Error::Refused { code, message } => Error::Refused {
                    code,
                    message: without_values(&message),
                },
                other => other,
            })
    }

    pub(crate) async fn reboot(&self) -> Result<(), Error> {
        let reply = self
            .unary(
                Kind::Write,
                "/machine.MachineService/Reboot",
                wire::RebootRequest::default(),
            )
            .await;
        reply.map(|_: wire::RebootResponse| ())
    }

    /// Without Talos's own drain.
    pub(crate) async fn shut_down(&self) -> Result<(), Error> {
        let request = wire::ShutdownRequest { force: true };
        let reply = self.unary(Kind::Write, "/machine.MachineService/Shutdown", request);
        reply.await.map(|_: wire::ShutdownResponse| ())
    }

    /// Erases the config and the data, and reboots into maintenance mode. Talos itself stays
    /// installed.
    pub(crate) async fn reset(&self) -> Result<(), Error> {
        let has_separate_volumes =
            Feature::SeparateSystemVolumes.is_in(self.version().await?.minor());
        let own: &[_] = if has_separate_volumes {
            &["ETCD", "CRI", "KUBELET", "LOG"]
        } else {
            &[]
        };
        let labels = ["STATE", "EPHEMERAL"].iter().chain(own).copied();
        let wiped = labels.map(|label| wire::ResetPartitionSpec {
            label: label.into(),
            wipe: true,
        });
        let mode = wire::reset_request::WipeMode::SystemDisk.into();
        let request = wire::ResetRequest {
            graceful: false,
            reboot: true,
            system_partitions_to_wipe: wiped.collect(),
            mode,
        };
        self.unary(Kind::Write, "/machine.MachineService/Reset", request)
            .await
            .map(|_: wire::ResetResponse| ())
    }

    /// Into the system's image store, or else Kubernetes's.
    pub(crate) async fn pull(&self, reference: &str, system: bool) -> Result<(), Error> {
        let namespace = if system {
            ContainerdNamespace::NsSystem
        } else {
            ContainerdNamespace::NsCri
        };
        let request = wire::ImagePullRequest {
            namespace: namespace.into(),
            reference: reference.into(),
        };
        self.unary(Kind::Transfer, "/machine.MachineService/ImagePull", request)
            .await
            .map(|_: wire::ImagePullResponse| ())
    }

    /// Installs and reboots.
    pub(crate) async fn upgrade(&self, image: &str, force: bool) -> Result<(), Error> {
        let request = wire::UpgradeRequest {
            image: image.into(),
            force,
            ..Default::default()
        };
        self.unary(Kind::Transfer, "/machine.MachineService/Upgrade", request)
            .await
            .map(|_: wire::UpgradeResponse| ())
    }

    /// Talos 1.13 and later. Gives the name under which the image is stored.
    pub(crate) async fn pull_installer(&self, image: &str) -> Result<String, Error> {
        let request = wire::ImageServicePullRequest {
            containerd: Some(system_images()),
            image_ref: image.into(),
        };
        let replies: Vec<wire::ImageServicePullResponse> = self
            .call(Kind::Transfer, "/machine.ImageService/Pull", vec![request])
            .await?;
        let name = replies.into_iter().find_map(|reply| match reply.response? {
            wire::image_service_pull_response::Response::Name(name) => Some(name),
            wire::image_service_pull_response::Response::PullProgress(_) => None,
        });
        name.ok_or_else(|| empty_reply("the pull"))
    }

    /// Talos 1.13 and later: writes a pulled image to disk, and does not reboot.
    pub(crate) async fn install(&self, name: String) -> Result<(), Error> {
        let source = Some(wire::InstallArtifactsSource { image_name: name });
        let request = wire::LifecycleServiceUpgradeRequest {
            containerd: Some(system_images()),
            source,
        };
        let replies: Vec<wire::LifecycleServiceUpgradeResponse> = self
            .call(
                Kind::Transfer,
                "/machine.LifecycleService/Upgrade",
                vec![request],
            )
            .await?;
        let mut last_line = String::new();
        for progress in replies
            .into_iter()
            .filter_map(|reply| reply.progress?.response)
        {
            match progress {
                Progress::Message(line) => last_line = line,
                Progress::ExitCode(0) => return Ok(()),
                // The stream itself ends with OK.
                Progress::ExitCode(code) => {
                    return Err(Error::Unexpected(format!(
                        "the installer exited with {code}: {}",
                        last_line.trim()
                    )));
                }
            }
        }
        Err(Error::Unexpected(
            "the installer ended without an exit code".into(),
        ))
    }
}

fn system_images() -> ContainerdInstance {
    ContainerdInstance {
        driver: ContainerDriver::Cri.into(),
        namespace: ContainerdNamespace::NsSystem.into(),
    }
}

/// A refusal may quote values, dump unknown keys as YAML or end in a diff. Only its unquoted
/// sentences are kept.
pub fn without_values(message: &str) -> String {
    static QUOTED: std::sync::LazyLock<regex::Regex> = std::sync::LazyLock::new(|| {
        regex::Regex::new(r#""(?:[^"\\]|\\.)*"?|`[^`]*`?"#).expect("a valid pattern")
    });
    let sentences = message
        .lines()
        .enumerate()
        .filter(|(index, line)| *index == 0 || line.starts_with("\t* "));
    let sentences: Vec<_> = sentences
        .map(|(_, line)| QUOTED.replace_all(line.trim(), "\"…\""))
        .collect();
    sentences.join(" ")
}
