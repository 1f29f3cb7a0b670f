package mcp

import (
	"bytes"
	"fmt"
	"image"
	_ "image/gif" // The import registers the format.
	"image/jpeg"
	"image/png"
	"net/http"
	"slices"

	"github.com/modelcontextprotocol/go-sdk/mcp"
	"golang.org/x/image/draw"
	_ "golang.org/x/image/webp" // The import registers the format.
)

const (
	// maxImageBytes keeps a result, in base64, beneath the 1 MB that the strictest clients take.
	maxImageBytes = 700_000
	// maxImageSide is the most pixels that models take in a conversation with many images.
	maxImageSide = 2000
	// maxImagePixels bounds the memory for decoding.
	maxImagePixels = 40_000_000
)

func isImage(head []byte) bool {
	return slices.Contains([]string{"image/png", "image/jpeg", "image/gif", "image/webp"}, http.DetectContentType(head))
}

// showImage returns an image within the bounds, and a sentence that describes it. It decodes even one that is small
// enough, because a model's API refuses the whole conversation for a damaged image.
func showImage(data []byte) (_ *mcp.ImageContent, description string, _ error) {
	config, format, err := image.DecodeConfig(bytes.NewReader(data))
	if err != nil {
		return nil, "", err
	}
	if pixels := int64(config.Width) * int64(config.Height); pixels == 0 || pixels > maxImagePixels {
		return nil, "", fmt.Errorf("it has %d x %d pixels, and may have from 1 to %d", config.Width, config.Height, maxImagePixels)
	}
	picture, _, err := image.Decode(bytes.NewReader(data))
	if err != nil {
		return nil, "", err
	}
	description = fmt.Sprintf("a %s image of %d x %d pixels", format, config.Width, config.Height)
	if len(data) <= maxImageBytes && max(config.Width, config.Height) <= maxImageSide {
		return &mcp.ImageContent{MIMEType: "image/" + format, Data: data}, description, nil
	}
	for side := maxImageSide; ; side = side * 3 / 4 {
		picture = shrink(picture, side)
		shown, err := encodeImage(picture)
		if err != nil || len(shown.Data) <= maxImageBytes {
			return shown, fmt.Sprintf("%s, shown at %d x %d", description, picture.Bounds().Dx(), picture.Bounds().Dy()), err
		}
	}
}

// shrink scales a picture down until neither side is longer than side. No step more than halves it, or thin lines would vanish.
func shrink(picture image.Image, side int) image.Image {
	for {
		size := picture.Bounds().Size()
		longest := max(size.X, size.Y)
		if longest <= side {
			return picture
		}
		size = size.Mul(max(side, longest/2)).Div(longest)
		smaller := image.NewRGBA(image.Rect(0, 0, max(size.X, 1), max(size.Y, 1)))
		draw.ApproxBiLinear.Scale(smaller, smaller.Rect, picture, picture.Bounds(), draw.Src, nil)
		picture = smaller
	}
}

// encodeImage returns a PNG if that is small enough, and otherwise a JPEG on a white ground.
func encodeImage(picture image.Image) (*mcp.ImageContent, error) {
	var data bytes.Buffer
	if err := png.Encode(&data, picture); err != nil || data.Len() <= maxImageBytes {
		return &mcp.ImageContent{MIMEType: "image/png", Data: data.Bytes()}, err
	}
	opaque := image.NewRGBA(picture.Bounds())
	draw.Draw(opaque, opaque.Rect, image.White, image.Point{}, draw.Src)
	draw.Draw(opaque, opaque.Rect, picture, opaque.Rect.Min, draw.Over)
	data.Reset()
	err := jpeg.Encode(&data, opaque, nil)
	return &mcp.ImageContent{MIMEType: "image/jpeg", Data: data.Bytes()}, err
}
