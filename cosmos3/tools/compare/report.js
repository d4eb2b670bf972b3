// Plays each sample's clips as one. Left to loop alone, they drift apart.
for (const section of document.querySelectorAll("section[data-fps]")) {
  const videos = [...section.querySelectorAll("video")];
  const [lead, ...others] = videos;
  const button = section.querySelector("button");
  const slider = section.querySelector("input");
  const fps = Number(section.dataset.fps);
  let wanted = !matchMedia("(prefers-reduced-motion: reduce)").matches;
  let visible = false;

  const show = (frame) => {
    slider.value = frame;
    section.querySelector("output").value = slider.value;
  };

  // To the middle of the frame, where rounding cannot choose its neighbour.
  const hold = (frame) => {
    show(frame);
    for (const video of videos) {
      video.pause();
      video.currentTime = (Number(slider.value) + 0.5) / fps;
    }
  };

  const tick = () => {
    if (visible && wanted) {
      if (videos.every((video) => video.ended)) {
        hold(0);
      } else if (videos.every((video) => video.paused)) {
        if (videos.every((video) => video.readyState >= video.HAVE_FUTURE_DATA)) {
          for (const video of videos) if (!video.ended) video.play().catch(refused);
        }
      } else {
        show(Math.floor(lead.currentTime * fps));
        // A seek stalls a clip, so one that strays changes its speed instead.
        for (const video of others) {
          const behind = (lead.currentTime - video.currentTime) * fps;
          video.playbackRate = Math.abs(behind) < 0.25 ? 1 : Math.min(Math.max(1 + behind / 2, 0.25), 3);
        }
      }
    }
    requestAnimationFrame(tick);
  };

  const want = (playing) => {
    wanted = playing;
    button.textContent = wanted ? "Pause" : "Play";
  };

  // A phone that saves power plays only after a tap.
  const refused = (error) => error.name === "NotAllowedError" && want(false);

  button.onclick = () => {
    want(!wanted);
    hold(slider.value);
  };
  slider.oninput = () => {
    want(false);
    hold(slider.value);
  };
  new IntersectionObserver((entries) => {
    visible = entries.at(-1).isIntersecting;
    for (const video of visible ? videos : []) video.preload = "auto";
    if (visible || !lead.paused) hold(slider.value);
  }).observe(section);

  for (const video of videos) video.controls = false;
  section.querySelector(".player").hidden = false;
  want(wanted);
  tick();
}
