//! The status page in headless Chromium.

use kedge::source::commit_all;

use crate::process::{CLUSTER, Daemon, Site, eventually};
use crate::support::programs::{Run, program};

const MARKUP: &str = "<img src=x onerror=alert(1)><script>document.title='owned'</script>";
const FLAGS: &str = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
    --disable-component-update --disable-sync --hide-scrollbars --window-size=1120,1010";

fn chromium(site: &Site, daemon: &Daemon, more: &[&str]) -> String {
    let mut chromium = program("chromium", site.home());
    chromium.args(FLAGS.split(' ')).args([
        "--user-data-dir=browser",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ]);
    chromium
        .args(
            rustix::process::geteuid()
                .is_root()
                .then_some("--no-sandbox"),
        )
        .args(more)
        .arg(daemon.url())
        .succeed()
}

#[test]
#[ignore = "interop"]
fn the_page_shows_hosts_rules_and_a_rollout_and_keeps_markup_as_text() {
    let site = Site::of(5).built();
    site.sim()
        .as_root("POST", "/nodes/pve2/qemu", &[("vmid", "700")])
        .unwrap();
    eventually("the VM", || {
        site.sim()
            .inspect()
            .vms
            .get(&700)
            .is_some_and(|vm| !vm.config.contains_key("lock"))
    });
    site.sim().edit_config_file(700, "name", MARKUP);
    site.sim()
        .as_root("DELETE", "/cluster/ha/rules/kedge-home-demo-worker", &[])
        .unwrap();
    site.change(CLUSTER, "memory: 8192", "memory: 16384");
    commit_all(&site.path(""), MARKUP).unwrap();
    site.configure("mode: observe");
    let daemon = site.daemon();
    let escaped = MARKUP.replace('<', "&lt;").replace('>', "&gt;");
    eventually("the name", || {
        daemon
            .get("/")
            .1
            .contains(&format!("<span>{escaped}</span>"))
    });

    let page = chromium(&site, &daemon, &["--dump-dom"]);
    let shown = [
        "<title>kedge: demo waiting</title>",
        &format!("<span>{escaped}</span>"),
        &format!("new commit: {escaped}"),
        r#"<h3>pve4</h3><ul><li class="vm worker" style="--hue: 212"><span>demo-w1</span>"#,
        r#"<li class="vm controlplane" style="--hue: 212"><span>demo-cp2</span>"#,
        "Broken rule kedge-home-demo-worker: it is missing",
        r#"<progress max="1" value="0">"#,
        r#"<meta http-equiv="refresh""#,
    ];
    for part in shown.iter() {
        assert!(page.contains(part), "{part} is not in {page}");
    }
    assert!(
        ["<img", "<script", "http://", "https://", "url("]
            .iter()
            .all(|part| !page.contains(part)),
        "{page}"
    );

    // Of the top left pixel, which is the page's background.
    let brightness = |scheme: u8| {
        let choice = format!("--blink-settings=preferredColorScheme={scheme}");
        chromium(&site, &daemon, &["--screenshot=page.png", &choice]);
        let png = std::fs::read(site.home().join("page.png")).unwrap();
        let data = png.windows(4).position(|name| name == b"IDAT").unwrap() + 4;
        let mut filter_and_red = [0; 2];
        std::io::Read::read_exact(
            &mut flate2::read::ZlibDecoder::new(&png[data..]),
            &mut filter_and_red,
        )
        .unwrap();
        filter_and_red[1]
    };
    let (dark, light) = (brightness(0), brightness(1));
    assert!(dark < 40 && light > 215, "{dark} and {light}");
}
