package mcp

import (
	"bytes"
	"image"
	"image/gif"
	"image/jpeg"
	"image/png"
	"io"
	"math/rand/v2"
	"strings"
	"testing"
)

func encoded(t *testing.T, encode func(io.Writer, image.Image) error, picture image.Image) []byte {
	t.Helper()
	var data bytes.Buffer
	if err := encode(&data, picture); err != nil {
		t.Fatal(err)
	}
	return data.Bytes()
}

func encodeGIF(w io.Writer, picture image.Image) error  { return gif.Encode(w, picture, nil) }
func encodeJPEG(w io.Writer, picture image.Image) error { return jpeg.Encode(w, picture, nil) }

func TestImagesAreShownWithinTheBounds(t *testing.T) {
	small, noise := image.NewGray(image.Rect(0, 0, 3, 2)), image.NewNRGBA(image.Rect(0, 0, 600, 500))
	if _, err := rand.NewChaCha8([32]byte{}).Read(noise.Pix); err != nil {
		t.Fatal(err)
	}
	for name, c := range map[string]struct {
		data   []byte
		format string
		size   image.Point
	}{
		"a small PNG":    {encoded(t, png.Encode, small), "png", image.Pt(3, 2)},
		"a small JPEG":   {encoded(t, encodeJPEG, small), "jpeg", image.Pt(3, 2)},
		"a small GIF":    {encoded(t, encodeGIF, small), "gif", image.Pt(3, 2)},
		"a long, thin":   {encoded(t, png.Encode, image.NewGray(image.Rect(0, 0, 2, 9000))), "png", image.Pt(1, maxImageSide)},
		"too many bytes": {encoded(t, png.Encode, noise), "jpeg", noise.Rect.Max},
	} {
		shown, _, err := showImage(c.data)
		if err != nil || !isImage(c.data) {
			t.Fatalf("%s is not taken for an image: %v", name, err)
		}
		config, format, err := image.DecodeConfig(bytes.NewReader(shown.Data))
		if err != nil || format != c.format || shown.MIMEType != "image/"+format || image.Pt(config.Width, config.Height) != c.size || len(shown.Data) > maxImageBytes {
			t.Errorf("%s: %d bytes of %s as %s, %d x %d: %v", name, len(shown.Data), format, shown.MIMEType, config.Width, config.Height, err)
		}
	}
}

func TestAnImageOfTooManyPixelsIsNotDecoded(t *testing.T) {
	data := encoded(t, encodeGIF, image.NewGray(image.Rect(0, 0, 1, 1)))
	copy(data[len("GIF89a"):], "\xff\xff\xff\xff") // These are its width and its height.
	if _, _, err := showImage(data); err == nil || !strings.Contains(err.Error(), "65535 x 65535") {
		t.Errorf("got %v", err)
	}
}
