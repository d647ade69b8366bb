let figures;

function loadPayload() {
  figures = [...document.querySelectorAll("[data-figure]")].map(({ id, dataset }) => [
    id,
    dataset.figure,
  ]);
}

function drawFigures() {
  const promises = figures.map(([id, figure]) => {
    const { data, layout } = JSON.parse(figure);
    if (narrowViewport.matches) {
      Object.assign(layout.margin, { l: 76, r: 20 });
      Object.assign(layout.legend, { font: { size: 11 }, maxheight: 0.65 });
      Object.assign(layout.xaxis, { dtick: layout.xaxis.dtick && 60, tickangle: 0, nticks: 4 });
    }
    return plotChart(id, data, layout);
  });
  return Promise.all(promises);
}

const VIEWS = [[drawFigures]];
