import pytest
from e2b import BuildException, Sandbox, SandboxException, Template, wait_for_file

pytestmark = [pytest.mark.both, pytest.mark.usefixtures("helped")]


def test_each_kind_of_step_has_its_effect(tmp_path):
    (tmp_path / "src/deep").mkdir(parents=True)
    (tmp_path / "src/deep/a b.txt").write_text("copied")
    (tmp_path / "tool.sh").write_text("#!/bin/sh\necho tool\n")
    awkward = 'a "quote", a \\ and\na second line'
    template = (
        Template(file_context_path=tmp_path)
        .from_image("debian:12")
        .set_envs({"AWKWARD": awkward})
        .run_cmd('id -un >built-by; printf %s "$AWKWARD" >awkward')
        .copy("tool.sh", "/usr/bin/tool", user="root", mode=0o755)
        .set_user("root")
        .set_workdir("/app")
        .copy("src", "src")
    )
    Template.build(template, "steps", memory_mb=300)
    with Sandbox.create("steps") as sandbox:
        result = sandbox.commands.run("pwd; id -un; tool; cat /home/user/built-by 'src/deep/a b.txt'")
        assert result.stdout == "/app\nroot\ntool\nuser\ncopied"
        assert sandbox.files.read("/home/user/awkward") == awkward
        assert sandbox.get_info().memory_mb == 300


def test_a_profile_does_not_replace_the_path():
    template = (
        Template()
        .from_image("debian:12")
        .run_cmd("""echo 'PATH=/usr/bin; for f in /etc/profile.d/*; do . $f; done' >/etc/profile""", user="root")
        .run_cmd("echo 'PATH=$PATH:/own' >.profile")
        .set_envs({"PATH": "/opt/venv/bin:/usr/bin"})
        .set_start_cmd("echo $PATH >started", "test -s started")
    )
    Template.build(template, "path")
    with Sandbox.create("path") as sandbox:
        assert sandbox.commands.run("cat started; echo $PATH").stdout == "/opt/venv/bin:/usr/bin:/own\n" * 2
        assert sandbox.commands.run("echo $PATH", envs={"PATH": "/bin"}).stdout == "/bin:/own\n"


def test_the_log_says_once_why_a_template_is_not_ready():
    logs = []
    ready = "echo >>tries; [ $(wc -l <tries) = 3 ] || ss"
    template = Template().from_image("debian:12").set_ready_cmd(ready)
    Template.build(template, "slow", on_build_logs=lambda entry: logs.append(entry.message))
    assert sum("ss: command not found" in line for line in logs) == 1


def test_a_step_is_cached_unless_the_client_says_otherwise():
    def built(**options):
        template = Template().from_image("debian:12").run_cmd("cat /proc/sys/kernel/random/uuid >stamp")
        Template.build(template, "stamped", **options)
        with Sandbox.create("stamped") as sandbox:
            return sandbox.files.read("stamp")

    assert built() == built() != built(skip_cache=True)


def test_a_failed_build_says_why_and_leaves_the_last_one():
    Template.build(Template().from_image("debian:12").run_cmd("echo good >state"), "app")
    broken = Template().from_image("debian:12").run_cmd("echo no such $((0)) | sed s/0/thing/ >&2; exit 7")
    logs = []
    with pytest.raises(BuildException, match="no such thing"):
        Template.build(broken, "app", on_build_logs=lambda entry: logs.append(entry.message))
    assert "no such thing" in logs
    with Sandbox.create("app") as sandbox:
        assert sandbox.files.read("state") == "good\n"


def test_a_sandbox_is_ready_when_it_is_returned():
    start = "sleep 0.3; echo $$ >/tmp/pid; exec sleep infinity"
    Template.build(Template().from_image("debian:12").set_start_cmd(start, wait_for_file("/tmp/pid")), "server")
    Template.build(Template().from_template("server").run_cmd("touch extended"), "extended")
    with Sandbox.create("extended") as sandbox:
        assert sandbox.commands.run("ls; kill -0 $(cat /tmp/pid)").stdout == "extended\n"


def test_a_start_command_that_fails_fails_the_build():
    with pytest.raises(BuildException, match=r"start command has failed: exit status 4 \(no port\)"):
        Template.build(Template().from_image("debian:12").set_start_cmd("echo no port >&2; exit 4", "false"), "dead")
    assert not Template.exists("dead")
    with pytest.raises(BuildException, match="copy a script"):
        Template.build(Template().from_image("debian:12").set_start_cmd("true " * 2000, "true"), "dead")


def test_a_start_command_that_fails_later_keeps_nobody_from_the_files():
    once = Template().from_image("debian:12").set_start_cmd("mkdir lock && touch ready && sleep infinity", "rm ready")
    Template.build(once, "once")
    with Sandbox.create("once") as sandbox:
        sandbox.files.write("work", "kept")
        with Sandbox.create(sandbox.create_snapshot().snapshot_id) as copy:
            assert copy.files.read("work") == "kept"


def test_a_pattern_copies_as_in_a_dockerfile(tmp_path):
    for name in "src/a/x.txt", "src/b/y.txt", "one-1.txt":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    template = Template(file_context_path=tmp_path).from_image("debian:12")
    template = template.copy("src/*/*.txt", "flat/").copy("one*.txt", "renamed").copy("src/**/x.txt", "deep/")
    Template.build(template, "patterns")
    with Sandbox.create("patterns") as sandbox:
        found = sandbox.commands.run("find * -type f").stdout.split()
    assert sorted(found) == ["deep/a/x.txt", "flat/x.txt", "flat/y.txt", "renamed"]


def test_tags_choose_among_builds():
    for version in "one", "two":
        Template.build(Template().from_image("debian:12").run_cmd(f"echo {version} >version"), f"tagged:{version}")
    Template.assign_tags("tagged:one", ["stable"])
    Template.remove_tags("tagged", ["one"])
    assert sorted(tag.tag for tag in Template.get_tags("tagged")) == ["stable", "two"]
    with Sandbox.create("tagged:stable") as sandbox:
        assert sandbox.files.read("version") == "one\n"
    with pytest.raises(SandboxException, match="does not exist"):
        Sandbox.create("tagged:one")
