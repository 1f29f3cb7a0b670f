package snapshot

import (
	"bytes"
	"slices"
	"strings"

	"github.com/agent-runner/agent-runner/internal/credential"
	"github.com/agent-runner/agent-runner/internal/fstree"
	"github.com/agent-runner/agent-runner/internal/gitrepo"
)

// maxWhole is the size of the largest file that is stripped, or compared with what git has. A larger one is withheld.
const maxWhole = 64 << 20

// An Entry's Note is zero until its content has been examined, and then clean plus its evidence.
const clean = 1

// An inspector keeps the credentials of a host's directory out of a snapshot. A nil one lets everything in.
//
// A file is examined when it is read, and stored only if there is nothing against it. Otherwise it stays
// unread until git has been asked about it. The stat cache keeps the evidence, so a known tree is not read again.
type inspector struct {
	source fstree.Source
	filter *fstree.Filter
	// suspects are the files that are yet to be examined, and those that have something against them.
	// While files are being read, the map does not change, and each suspect is one goroutine's.
	suspects map[string]*suspect
	// bytecode has the source of each .pyc file that waits for its source to be judged.
	bytecode map[string]string
	// withheld are the entries that have been taken out of the snapshot.
	withheld []fstree.Entry
}

type suspect struct {
	zone     credential.Zone
	name     string // as credential.Layout has it
	evidence credential.Evidence
	private  bool
	git      *gitrepo.Status // nil until git has been asked
	// indexCopied says that the snapshot has the index of the file's repository, and so its history.
	indexCopied        bool
	stripped, withheld bool
	// wasWithheld says that a job may have changed what git says of the file since it was last withheld.
	wasWithheld bool
}

// weigh sets the evidence. A file that was withheld comes only as git has it, and no job can know that blob's id.
func (s *suspect) weigh(evidence credential.Evidence) {
	if s.wasWithheld && (evidence != credential.None || s.private) {
		evidence = credential.SecretPath
	}
	s.evidence = evidence
}

// newInspector finds the suspects among entries that have what the cache knows of them.
// The zones come from listed, so that no file of the request's can pass a directory off as git's or a package's.
func newInspector(o *Options, entries, listed []fstree.Entry) *inspector {
	if !o.Filter.Project {
		return nil
	}
	in := &inspector{source: o.Source, filter: &o.Filter, suspects: map[string]*suspect{}}
	layout := credential.NewLayout(o.SourceName, listed)
	for i := range entries {
		e := &entries[i]
		private := e.Kind == fstree.File && e.Mode&0o077 == 0 && e.Size > 0
		known := e.Note == clean && e.Hash != fstree.Hash{} && !private
		if _, given := o.Overlay[e.Path]; given || known || o.Filter.AllowSecrets.Match(e.Path) {
			continue
		}
		_, base := fstree.Split(e.Path)
		if e.Kind == fstree.Dir {
			// The filter has entered a secret directory only for what is tracked or allowed there.
			if fstree.IsSecret(base) && (i+1 == len(entries) || !fstree.Beneath(entries[i+1].Path, e.Path)) {
				zone, _ := layout.Of(e.Path)
				in.suspects[e.Path] = &suspect{zone: zone, withheld: true}
			}
			continue
		}
		zone, name := layout.Of(e.Path)
		evidence := credential.None
		switch {
		case zone == credential.GitObjects:
			continue
		case zone == credential.Packages:
			if !fstree.IsSecret(base) {
				continue
			}
			evidence = credential.SecretPath
		case e.Kind == fstree.Symlink:
			if !fstree.IsSecret(name) {
				continue
			}
			evidence = credential.SecretPath
		case e.Note != 0:
			evidence = credential.Evidence(e.Note - clean)
		default:
			e.Hash = fstree.Hash{} // The store may have it from a job that was allowed it.
			if zone != credential.GitData {
				evidence = credential.ByName(name)
			}
		}
		s := &suspect{zone: zone, name: name, private: private && zone == credential.Project, wasWithheld: o.withheldBefore[e.Path]}
		s.weigh(evidence)
		in.suspects[e.Path] = s
	}
	in.findBytecode(o, entries)
	return in
}

func (s *suspect) needsGit() bool {
	return s.git == nil && !s.withheld && s.zone != credential.GitData && (s.evidence != credential.None || s.private)
}

// mustMatchIndex reports whether the file comes only if it is as git has it.
func (s *suspect) mustMatchIndex() bool {
	return s.git != nil && s.evidence.MustMatchIndex(*s.git)
}

// staysOut judges a file whose status in git is known, if that matters.
func (s *suspect) staysOut(edited bool) bool {
	switch {
	case s.git == nil:
		return s.evidence != credential.None
	case s.zone == credential.Cache && s.evidence < credential.Strong:
		return false
	case !s.indexCopied && fstree.IsSecret(s.name):
		return true
	case s.private && !s.git.PrivateUmask:
		return s.evidence.OfPrivateFile().Withholds(*s.git, edited)
	}
	return s.evidence.Withholds(*s.git, edited)
}

// judge asks git about the suspects that need it, and returns entries without those that stay out.
func (in *inspector) judge(entries []fstree.Entry) ([]fstree.Entry, error) {
	if in == nil {
		return entries, nil
	}
	if err := in.askGit(entries); err != nil {
		return nil, err
	}
	out := map[string]bool{}
	for path, s := range in.suspects {
		if !s.withheld && s.evidence == credential.None && !s.private {
			continue
		}
		i, found := fstree.Find(entries, path)
		if !found {
			continue
		}
		e := &entries[i]
		edited := e.Kind == fstree.Symlink && s.mustMatchIndex() && !s.git.Blob.Matches([]byte(e.Target))
		s.withheld = s.withheld || s.staysOut(edited)
		if s.withheld {
			in.withheld, out[path] = append(in.withheld, *e), true
		}
	}
	in.judgeBytecode(entries, out)
	if len(out) == 0 {
		return entries, nil
	}
	return fstree.Without(entries, func(e *fstree.Entry) bool { return out[e.Path] }), nil
}

func (in *inspector) askGit(entries []fstree.Entry) error {
	var paths []string
	for path, s := range in.suspects {
		if s.needsGit() {
			paths = append(paths, path)
		}
	}
	if len(paths) == 0 {
		return nil
	}
	statuses, err := in.source.GitStatus(paths)
	if err != nil {
		return err
	}
	for n, path := range paths {
		s := in.suspects[path]
		s.git = &statuses[n]
		_, s.indexCopied = fstree.Find(entries, s.git.Index)
		if i, found := fstree.Find(entries, path); found && s.mustMatchIndex() {
			entries[i].Hash = fstree.Hash{} // The comparison needs its content.
		}
	}
	return nil
}

// needsWhole reports whether admit must have all of a large file, and not only its start.
func (in *inspector) needsWhole(e *fstree.Entry, start []byte) bool {
	s := in.suspect(e)
	switch {
	case s == nil:
		return false
	case s.zone == credential.GitData:
		return credential.MayStrip(e.Path, start)
	}
	return s.mustMatchIndex() || s.git != nil && s.git.Tracked && e.Size <= maxWhole // Its content may yet make it a secret path.
}

func (in *inspector) suspect(e *fstree.Entry) *suspect {
	if in == nil {
		return nil
	}
	return in.suspects[e.Path]
}

// admit examines a file, and returns what is to be stored of it, if anything. Several goroutines may call it at once.
func (in *inspector) admit(e *fstree.Entry, content []byte) (_ []byte, admitted bool) {
	s := in.suspect(e)
	if s == nil {
		return content, in == nil || in.bytecode[e.Path] == ""
	}
	kept, examine := content, credential.Examine
	switch {
	case len(content) > maxWhole:
		s.withheld = true
		return nil, false
	case s.zone == credential.GitData:
		kept, examine = credential.StripGitData(e.Path, content), credential.ExamineGitData
	case credential.IsGitConfig(e.Path) && len(content) < smallFile:
		kept = credential.StripGitConfig(content)
	}
	s.stripped = !bytes.Equal(kept, content)
	if s.stripped {
		e.Stamp = fstree.Stamp{} // What is stored is not the file that the stamp stands for.
	}
	evidence := examine(s.name, kept[:min(len(kept), smallFile)])
	e.Note = clean + uint8(evidence)
	s.weigh(evidence)
	if s.needsGit() {
		return nil, false
	}
	s.withheld = s.staysOut(s.mustMatchIndex() && !s.git.Blob.Matches(content))
	return kept, !s.withheld
}

// report names in the snapshot what it lacks. What lies among packages comes last, as it is hardly the user's.
func (in *inspector) report(snapshot *Snapshot) {
	var paths, amongPackages []string
	for path, s := range in.suspects {
		if s.withheld || s.stripped {
			paths = append(paths, path)
		}
	}
	slices.SortFunc(paths, fstree.Compare)
	for _, path := range paths {
		s := in.suspects[path]
		if s.withheld {
			snapshot.Excluded = append(snapshot.Excluded, path)
		} else {
			snapshot.Stripped = append(snapshot.Stripped, path)
		}
		switch {
		case s.zone == credential.Packages:
			amongPackages = append(amongPackages, path)
		case s.withheld, !credential.IsGitLog(path):
			snapshot.Withheld = append(snapshot.Withheld, path)
		}
	}
	snapshot.Withheld = append(snapshot.Withheld, amongPackages...)
	slices.SortFunc(snapshot.Excluded, fstree.Compare)
	snapshot.Absent = snapshot.Excluded
	snapshot.Excluded = snapshot.Excluded[:min(len(snapshot.Excluded), fstree.MaxExcluded)]
}

// findBytecode finds what Python has compiled from the suspects. Such a file has every string of its source.
func (in *inspector) findBytecode(o *Options, entries []fstree.Entry) {
	in.bytecode = map[string]string{}
	for source := range in.suspects {
		module, isPython := strings.CutSuffix(source, ".py")
		if !isPython {
			continue
		}
		dir, name := fstree.Split(module)
		prefix := fstree.Join(dir, "__pycache__/"+name+".")
		for i, _ := fstree.Find(entries, prefix); i < len(entries) && strings.HasPrefix(entries[i].Path, prefix); i++ {
			path := entries[i].Path
			if _, given := o.Overlay[path]; !given && !o.Filter.AllowSecrets.Match(path) {
				in.bytecode[path] = source
			}
		}
	}
}

// judgeBytecode adds to out the bytecode of each withheld source, and lets in that of each stored one.
func (in *inspector) judgeBytecode(entries []fstree.Entry, out map[string]bool) {
	for path, source := range in.bytecode {
		i, found := fstree.Find(entries, source)
		switch {
		case in.suspects[source].withheld:
			in.suspects[path], out[path] = &suspect{zone: credential.Packages, withheld: true}, true
		case found && entries[i].HasContent() && entries[i].Hash == fstree.Hash{}:
			continue
		}
		delete(in.bytecode, path)
	}
}
