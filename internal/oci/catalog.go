package oci

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"regexp"
	"runtime"
	"slices"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

const (
	layoutMarker = "oci-layout"
	layoutIndex  = "index.json"

	// maxIndexDepth and maxManifests bound the search through nested indexes.
	maxIndexDepth = 8
	maxManifests  = 256
)

// A document is an index, which has Manifests, or a manifest, which has the
// rest. Media types are too often missing to tell them apart.
type document struct {
	Manifests []descriptor `json:"manifests"`
	Config    *descriptor  `json:"config"`
	Layers    []descriptor `json:"layers"`
}

func parseDocument(what string, text []byte) (*document, error) {
	var doc document
	if err := json.Unmarshal(text, &doc); err != nil {
		return nil, fmt.Errorf("%s is corrupt: %w", what, err)
	}
	return &doc, nil
}

type descriptor v1.Descriptor

func (d descriptor) listing() listing {
	l := listing{
		id: d.Digest.String(),
		// Where both are there, the second is only the tag.
		name: cmp.Or(d.Annotations["io.containerd.image.name"], d.Annotations["org.opencontainers.image.ref.name"]),
	}
	if d.Platform != nil {
		l.platform = d.Platform.String()
	}
	return l
}

// isAttachment reports whether d is an attestation, a signature or the like.
func (d descriptor) isAttachment() bool {
	return d.Annotations["vnd.docker.reference.type"] != "" || d.Annotations["io.containerd.manifest.subject"] != "" ||
		d.Platform != nil && d.Platform.OS == "unknown" ||
		d.ArtifactType != "" && !isImageConfig(types.MediaType(d.ArtifactType))
}

func isImageConfig(t types.MediaType) bool {
	return t == "" || t == types.OCIConfigJSON || t == types.DockerConfigJSON
}

// isForeign reports whether d is said to be for another platform than the host's.
func (d descriptor) isForeign() bool {
	p := d.Platform
	return p != nil && (cmp.Or(p.OS, "linux") != "linux" || cmp.Or(p.Architecture, runtime.GOARCH) != runtime.GOARCH)
}

// variant returns the processor variant that d is for. It is empty, and so sorts first, if d runs on every processor of its architecture.
func (d descriptor) variant() string {
	if d.Platform == nil {
		return ""
	}
	return d.Platform.Variant
}

func openLayout(files files, tag string) (*Image, error) {
	text, err := readText("the index", files(layoutIndex), nil)
	if err != nil {
		return nil, err
	}
	index, err := parseDocument("the index", text)
	if err != nil {
		return nil, err
	}
	if index.Manifests, err = choose(slices.DeleteFunc(index.Manifests, descriptor.isAttachment), tag); err != nil {
		return nil, err
	}
	// The path stays among the blobs, since a digest that was parsed has only hex digits.
	blob := func(d descriptor) opener { return files(path.Join("blobs", d.Digest.Algorithm, d.Digest.Hex)) }
	return (&search{manifest: blob, blob: blob}).find(index, 0)
}

// A search looks through a layout or a registry for the host's platform.
type search struct {
	manifest, blob func(descriptor) opener
	manifests      int // read so far
}

func (s *search) find(doc *document, depth int) (*Image, error) {
	if doc.Config != nil {
		return s.image(doc)
	}
	entries := slices.DeleteFunc(doc.Manifests, descriptor.isAttachment)
	slices.SortStableFunc(entries, func(a, b descriptor) int { return cmp.Compare(a.variant(), b.variant()) })
	var others platformError
	var absent error
	for _, d := range entries {
		if d.isForeign() {
			others = append(others, d.Platform.String())
			continue
		}
		img, err := s.follow(d, depth+1)
		if platforms, foreign := errors.AsType[platformError](err); foreign {
			others = append(others, platforms...)
		} else if errors.Is(err, fs.ErrNotExist) { // `docker save` lists the platforms that it has not pulled, too.
			absent = cmp.Or(absent, err)
		} else if !errors.Is(err, errNoImage) {
			return img, err
		}
	}
	if absent != nil || others == nil {
		return nil, cmp.Or(absent, errNoImage)
	}
	return nil, others
}

func (s *search) follow(d descriptor, depth int) (*Image, error) {
	s.manifests++
	if s.manifests > maxManifests || depth > maxIndexDepth {
		return nil, errors.New("its indexes are nested too deeply or list too many manifests")
	}
	text, err := readText("the manifest", s.manifest(d), &d.Digest)
	if err != nil {
		return nil, err
	}
	return s.findIn(text, depth)
}

// findIn is find for the text of a document, whose digest becomes an alias of the image.
func (s *search) findIn(text []byte, depth int) (*Image, error) {
	doc, err := parseDocument("the manifest", text)
	if err != nil {
		return nil, err
	}
	img, err := s.find(doc, depth)
	if err == nil {
		img.Aliases = append(img.Aliases, DigestOf(text))
	}
	return img, err
}

func (s *search) image(manifest *document) (*Image, error) {
	if t := manifest.Config.MediaType; !isImageConfig(t) {
		return nil, fmt.Errorf("%w, but an artifact of the type %s", errNoImage, t)
	}
	var layers []opener
	for _, d := range manifest.Layers {
		layers = append(layers, s.blob(d))
	}
	return newImage(s.blob(*manifest.Config), &manifest.Config.Digest, layers)
}

const saveManifest = "manifest.json"

// digestInName finds the digest in a config's file name: HEX.json, sha256:HEX or blobs/sha256/HEX.
var digestInName = regexp.MustCompile(`(?:^|[/:])([0-9a-f]{64})(?:\.json)?$`)

// A saved is an image in the manifest of a `docker save` archive, under one of its names.
type saved struct {
	Config   string
	RepoTags []string
	Layers   []string
	name     string
}

func (s saved) listing() listing {
	if digest := s.digest(); digest != nil {
		return listing{id: digest.String(), name: s.name}
	}
	return listing{id: s.Config, name: s.name}
}

// digest returns the digest that the config's file is named after, or nil.
func (s saved) digest() *v1.Hash {
	match := digestInName.FindStringSubmatch(s.Config)
	if match == nil {
		return nil
	}
	return &v1.Hash{Algorithm: "sha256", Hex: match[1]}
}

// readSaved lists the images of a `docker save` archive. It returns nothing for any other
// archive: a root file system may well have a manifest.json of its own.
func readSaved(files files) ([]saved, error) {
	text, err := readText(saveManifest, files(saveManifest), nil)
	if err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, errTooLarge) {
		return nil, errors.Unwrap(err) // the archive is at fault, not that one file
	}
	var images []saved
	isDockers := json.Unmarshal(text, &images) == nil && !slices.ContainsFunc(images, func(s saved) bool { return s.Config == "" })
	if !isDockers {
		return nil, nil
	}
	var tags []saved
	for _, s := range images {
		if len(s.RepoTags) == 0 {
			tags = append(tags, s)
		}
		for _, name := range s.RepoTags {
			s.name = name
			tags = append(tags, s)
		}
	}
	return tags, nil
}

func openSaved(files files, tags []saved, tag string) (*Image, error) {
	chosen, err := choose(tags, tag)
	if err != nil {
		return nil, err
	}
	s := chosen[0]
	var layers []opener
	for _, name := range s.Layers {
		layers = append(layers, files(name))
	}
	return newImage(files(s.Config), s.digest(), layers)
}

var errNoImage = errors.New("it holds no image")

// A listing is what a layout's or an archive's table of contents says of an entry.
type listing struct {
	// id is the same for entries that are one image under several names.
	id string
	// name is empty for an image without a tag, and platform where it is not stated.
	name, platform string
}

// A listed is an entry of a layout's or an archive's table of contents.
type listed interface{ listing() listing }

// choose returns the entries for the image with a tag, or for the only image if
// tag is empty. There are several if the image is for several platforms.
func choose[E listed](entries []E, tag string) ([]E, error) {
	chosen := slices.DeleteFunc(slices.Clone(entries), func(e E) bool { return tag != "" && !e.listing().has(tag) })
	switch {
	case len(entries) == 0:
		return nil, errNoImage
	case len(chosen) == 0:
		return nil, fmt.Errorf("it holds no image %q, only %s", tag, labels(entries))
	case !oneImage(chosen):
		return nil, fmt.Errorf("it holds several images, so choose with PATH:TAG from %s", labels(chosen))
	}
	return chosen, nil
}

// has reports whether a tag names the entry. For docker.io/library/debian:13, the tags debian:13 and 13 do too.
func (l listing) has(tag string) bool {
	if tag == l.id || tag == l.name || strings.HasSuffix(l.name, ":"+tag) {
		return true
	}
	ours, errOurs := name.ParseReference(l.name)
	theirs, errTheirs := name.ParseReference(tag)
	return errOurs == nil && errTheirs == nil && ours.Name() == theirs.Name()
}

func oneImage[E listed](entries []E) bool {
	first := entries[0].listing()
	ids := map[string]string{} // by platform
	for _, e := range entries {
		l := e.listing()
		if id, seen := ids[l.platform]; seen && id != l.id {
			return false
		}
		if l.id != first.id && (l.name != first.name || l.platform == "" || first.platform == "") {
			return false
		}
		ids[l.platform] = l.id
	}
	return true
}

// labels lists what choose would take as a tag for each entry.
func labels[E listed](entries []E) string {
	var all []string
	for _, e := range entries {
		all = append(all, cmp.Or(e.listing().name, e.listing().id))
	}
	return someOf(all)
}
