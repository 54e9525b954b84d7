# For .github/workflows in the site's repository; Forgejo and Gitea read the same format.
# It needs no key, no variable and no access to the site, so it works for anyone's pull request.
name: kedge
on:
  pull_request:
  # A pull request can use only its own cache and that of its base branch, which this run fills.
  push:
    branches: [main]
permissions:
  contents: read
env:
  # Put in kedge's repository, and the commit that the bastion runs.
  KEDGE_GIT: https://git.example/tools/kedge.git
  KEDGE_REV: "0000000000000000000000000000000000000000"
  RUSTUP_TOOLCHAIN: "1.95"
jobs:
  validate:
    runs-on: ubuntu-latest
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/cache@v4
        id: cache
        with:
          path: ~/.kedge
          key: kedge-${{ runner.os }}-${{ runner.arch }}-${{ env.KEDGE_REV }}
      - name: Build kedge
        if: steps.cache.outputs.cache-hit != 'true'
        run: |
          PATH=$HOME/.cargo/bin:$PATH
          # GitHub's runners have it, and other forges' may not.
          command -v rustup || curl --proto =https -fsS https://sh.rustup.rs | sh -s -- -y --default-toolchain none
          rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
          cargo install --locked --git "$KEDGE_GIT" --rev "$KEDGE_REV" --root ~/.kedge kedge
      - name: Say what a merge would do
        run: ~/.kedge/bin/kedge validate ${GITHUB_BASE_REF:+--base "origin/$GITHUB_BASE_REF"} | tee "$GITHUB_STEP_SUMMARY"
