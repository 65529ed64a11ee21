// The drawings that the demo model can answer about.

// Each shape is a form, a colour, the centre and the side, on a canvas of 640 by 480.
const SAMPLES = [
  ["Locate", "Locate the red circle.", [["circle", "#dc2323", 470, 125, 170], ["square", "#1e50e1", 150, 350, 160]]],
  ["Count", "How many shapes are there?",
    [["triangle", "#23a537", 160, 120, 170], ["circle", "#fa8c14", 480, 130, 160], ["square", "#8c28aa", 470, 360, 150]]],
  ["Describe", "Describe this picture.", [["square", "#f5dc1e", 150, 120, 160], ["triangle", "#1e50e1", 480, 360, 180]]],
  ["Colour", "What colour is the triangle?", [["triangle", "#23a537", 320, 240, 280]]],
];

function draw(shapes) {
  const canvas = element("canvas", { width: 640, height: 480 });
  const pen = canvas.getContext("2d");
  pen.fillStyle = "#f4f4f4";
  pen.fillRect(0, 0, canvas.width, canvas.height);
  for (const [form, colour, x, y, side] of shapes) {
    const half = side / 2;
    pen.beginPath();
    if (form === "circle") pen.arc(x, y, half, 0, 2 * Math.PI);
    else if (form === "square") pen.rect(x - half, y - half, side, side);
    else for (const corner of [[x - half, y + half], [x + half, y + half], [x, y - half]]) pen.lineTo(...corner);
    pen.fillStyle = colour;
    pen.fill();
  }
  return canvas.toDataURL("image/png");
}
