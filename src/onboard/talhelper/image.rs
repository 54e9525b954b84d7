//! The installer that talhelper gives a node, as far as kedge can describe it.

use serde_json::{Value, json};

use super::settings::Settings;
use kedge_base::problem::Problem;
use kedge_base::yaml::Node;
use kedge_machineconfig::Schematic;
use kedge_model::{Build, Factory, Version};

pub struct Image {
    pub schematic: Option<Value>,
    /// The one that kedge would install.
    pub installer: String,
    /// Why that is not talhelper's.
    pub unsupported: Option<String>,
}

impl Image {
    pub fn of(
        settings: &Settings,
        has_own_factory: bool,
        talos: &Version,
    ) -> Result<Self, Problem> {
        if let Some(url) = settings.text("talosImageURL") {
            return Ok(Self::named(url, "`talosImageURL`", talos));
        }
        let declared = settings.get("schematic");
        let id = declared
            .map(Schematic::parse)
            .transpose()?
            .unwrap_or_default()
            .id();
        let spec = settings.json("machineSpec");
        let is_metal = spec["mode"].as_str().is_none_or(|mode| mode == "metal");
        let unsupported = if spec["secureboot"] == true || !is_metal {
            Some(ONLY_METAL)
        } else if has_own_factory {
            Some(OTHER_FACTORY)
        } else {
            None
        };
        Ok(Self {
            schematic: declared.map(Node::expose_json),
            installer: installer(&id, talos),
            unsupported: unsupported.map(String::from),
        })
    }

    /// From an image with its tag. A patch has the last word.
    pub fn patched(image: &str, talos: &Version) -> Self {
        const WHAT: &str = "the installer that a patch names";
        let (repository, tag) = image.rsplit_once(':').unwrap_or((image, ""));
        let mut patched = Self::named(repository, WHAT, talos);
        if tag.parse::<Version>().ok().as_ref() != Some(talos) {
            let why = format!("{WHAT} is not at `talosVersion`");
            patched.unsupported.get_or_insert(why);
        }
        patched
    }

    fn named(repository: &str, what: &str, talos: &Version) -> Self {
        let mut parts = repository.rsplitn(3, '/');
        let id = parts
            .next()
            .filter(|id| id.len() == 64 && hex::decode(id).is_ok());
        let unsupported = match (id, parts.next(), parts.next()) {
            (None, ..) => Some(format!("{what} is none of an Image Factory's")),
            (_, Some("installer" | "metal-installer"), host) => {
                (host != Some(factory().0.authority())).then(|| OTHER_FACTORY.into())
            }
            _ => Some(ONLY_METAL.into()),
        };
        Self {
            schematic: id.map(|id| json!(id)),
            installer: installer(id.unwrap_or(&Schematic::default().id()), talos),
            unsupported,
        }
    }
}

const ONLY_METAL: &str = "kedge knows only the plain metal image for bare metal";
const OTHER_FACTORY: &str = "kedge takes its `imageFactory` from kedge.yaml";

fn factory() -> Factory {
    Factory(kedge_spec::PUBLIC_FACTORY.parse().expect("a constant URL"))
}

fn installer(schematic: &str, talos: &Version) -> String {
    let build = Build {
        is_metal: true,
        has_secure_boot: false,
    };
    factory().installer(build, schematic, talos)
}
